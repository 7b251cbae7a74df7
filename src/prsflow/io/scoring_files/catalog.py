"""Download and cache PGS Catalog scoring files and chain files. The Snakefile imports this: no numpy."""

import os
import re
import tempfile
from pathlib import Path

from prsflow.core.errors import InputError
from prsflow.domain.settings import Parameters

CATALOG_URL = "https://ftp.ebi.ac.uk/pub/databases/spot/pgs"
CHAIN_URL = "https://hgdownload.soe.ucsc.edu/goldenPath"
TIMEOUT_SECONDS = 60
RETRY_COUNT = 3
BLOCK_BYTES = 2**20
_UCSC_VERSIONS = {"NCBI36": 18, "GRCh37": 19, "GRCh38": 38}


class ScoringFileInput(Parameters):
    """A scoring file and its settings. `columns` maps roles to column names, overriding detection."""

    path: str
    columns: dict[str, str]
    min_coverage: float

    @property
    def paths(self) -> list[str]:
        return [self.path]


def is_catalog_id(text: str) -> bool:
    return re.fullmatch(r"PGS[0-9]{6}", text) is not None


def get_cache_path(pgs_id: str, genome_build: str | None) -> Path:
    """Return the cache path of the file harmonised to `genome_build`, or of the original if that is None."""
    file_name = f"{pgs_id}_hmPOS_{genome_build}.txt.gz" if genome_build else f"{pgs_id}.txt.gz"
    return _get_cache_directory() / "catalog" / file_name


def _get_cache_directory() -> Path:
    cache_home = os.environ.get("XDG_CACHE_HOME")
    return Path(os.environ.get("PRSFLOW_CACHE") or Path(cache_home or Path.home() / ".cache") / "prsflow")


def get_chain_path(source_build: str, target_build: str) -> Path:
    file_name = f"hg{_UCSC_VERSIONS[source_build]}ToHg{_UCSC_VERSIONS[target_build]}.over.chain.gz"
    return _get_cache_directory() / "chains" / file_name


def download_chain(source_build: str, target_build: str) -> Path:
    """Return UCSC's chain file, downloading it on a cache miss."""
    path = get_chain_path(source_build, target_build)
    base_url = (os.environ.get("PRSFLOW_CHAIN_URL") or CHAIN_URL).rstrip("/")
    url = f"{base_url}/hg{_UCSC_VERSIONS[source_build]}/liftOver/{path.name}"
    try:
        return path if path.is_file() else _fetch_url(url, path, None)
    except OSError as error:
        raise InputError(
            f"A liftover from {source_build} to {target_build} is required, but {url} cannot be downloaded "
            f"({error}). Download it manually, and set `chains` (--chains) to its path."
        ) from error


def download_scoring_file(pgs_id: str, genome_build: str | None) -> Path:
    """Return the cached file, downloading it on a cache miss. Only a file with the right MD5 is cached."""
    if not is_catalog_id(pgs_id):
        raise InputError(f"'{pgs_id}' is not a PGS Catalog ID. Expected PGS and six digits, as in PGS000001.")
    path = get_cache_path(pgs_id, genome_build)
    if not path.exists():
        base_url = (os.environ.get("PRSFLOW_CATALOG_URL") or CATALOG_URL).rstrip("/")
        directory = "ScoringFiles/Harmonized" if genome_build else "ScoringFiles"
        _download_verified(f"{base_url}/scores/{pgs_id}/{directory}/{path.name}", path)
    return path


def _download_verified(url: str, path: Path) -> None:
    alternative = "or download the file manually and set `weights` to its path."
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_directory = tempfile.TemporaryDirectory(prefix=".", dir=path.parent)
    except OSError as error:
        raise InputError(
            f"{path.parent} is not writable ({error.strerror}). Set PRSFLOW_CACHE to a writable directory."
        ) from error
    with temporary_directory as directory:
        try:
            md5 = _fetch_url(f"{url}.md5", Path(directory, "md5"), None).read_bytes()[:32].decode("latin-1")
            _fetch_url(url, path, f"md5:{md5}")
        except OSError as error:
            is_404 = getattr(getattr(error, "response", None), "status_code", None) == 404
            fix = "Check the ID" if is_404 else "Check the connection"
            raise InputError(f"{url} cannot be downloaded ({error}). {fix}, {alternative}") from error
        except ValueError as error:
            raise InputError(f"{url} does not match its MD5 checksum. Retry, {alternative}") from error


def _fetch_url(url: str, path: Path, checksum: str | None) -> Path:
    import pooch

    pooch.get_logger().setLevel("WARNING")
    cache = pooch.Pooch(path.parent, "", {path.name: checksum}, {path.name: url}, retry_if_failed=RETRY_COUNT)
    downloader = pooch.HTTPDownloader(chunk_size=BLOCK_BYTES, timeout=TIMEOUT_SECONDS)
    cache.fetch(path.name, downloader=downloader)
    path.chmod(path.parent.stat().st_mode & 0o666)  # pooch leaves it readable by its owner only.
    return path
