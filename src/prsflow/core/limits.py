"""Input sizes above which a run stops at once, each well above real use, and the disclosure threshold."""

MAX_TRAITS = 500
MAX_SCORES = 1_000
MAX_REPLICATES = 100_000
MAX_BOOTSTRAP_JOBS = 1_000
MAX_SHARDS = 1_000
MAX_CONFIG_BYTES = 2**20
MAX_PCS = 100
MAX_AUTOSOMES = 1_000
MAX_FOLDS = 20
MAX_COVARIATE_LEVELS = 500
MAX_GROUP_LEVELS = 100
MAX_LINE_BYTES = 16 * 2**20
MAX_DECOMPRESSED_BYTES = 32 * 2**30
MAX_WORKBOOK_BYTES = 2 * 2**30
MAX_PREAMBLE_LINES = 1_000_000
MAX_RELATED_PAIRS = 20_000_000

MIN_CELL_COUNT = 10  # The smallest count of samples that a shared output may show.
