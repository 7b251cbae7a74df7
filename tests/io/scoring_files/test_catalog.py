import gzip
import hashlib
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from prsflow.core.errors import InputError
from prsflow.harmonization.inputs import validate_scoring_file
from prsflow.io.scoring_files.catalog import download_scoring_file, is_catalog_id
from tests.cli.support import run_score, write_vcf
from tests.harmonization.support import (
    create_scoring_file_input,
)

FILES = {
    None: "PGS000001.txt.gz",
    "GRCh37": "Harmonized/PGS000001_hmPOS_GRCh37.txt.gz",
    "GRCh38": "Harmonized/PGS000001_hmPOS_GRCh38.txt.gz",
}


@pytest.fixture(autouse=True)
def catalog(tmp_path, monkeypatch):
    """A loopback HTTP server with the directory layout of the PGS Catalog's FTP site."""
    directory, requests = tmp_path / "site" / "scores" / "PGS000001" / "ScoringFiles", []
    errors = {}
    monkeypatch.setattr("pooch.core.time", SimpleNamespace(sleep=lambda seconds: None))
    (directory / "Harmonized").mkdir(parents=True)
    for weight, name in enumerate(FILES.values(), 1):
        data = gzip.compress(
            f"#pgs_id=PGS000001\nrsID\teffect_allele\teffect_weight\nrs1\tA\t{weight}\n".encode()
        )
        (directory / name).write_bytes(data)
        (directory / f"{name}.md5").write_text(f"{hashlib.md5(data).hexdigest()}  {name.split('/')[-1]}\n")

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

        def send_head(self):
            return self.send_error(errors.pop(self.path)) if self.path in errors else super().send_head()

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path / "site")) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("PRSFLOW_CATALOG_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("PRSFLOW_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield SimpleNamespace(
            directory=directory, requests=requests, errors=errors, cache=tmp_path / "cache" / "catalog"
        )
        server.shutdown()


@pytest.mark.parametrize("build", FILES)
def test_genome_build_selects_the_file_and_it_is_cached(catalog, build):
    path = download_scoring_file("PGS000001", build)
    assert path.read_bytes() == (catalog.directory / FILES[build]).read_bytes()
    assert download_scoring_file("PGS000001", build) == path
    assert len(catalog.requests) == 2
    assert list(catalog.cache.iterdir()) == [path]


def test_corrupt_download_is_not_cached(catalog):
    path = catalog.directory / FILES[None]
    original = path.read_bytes()
    path.write_bytes(original[:-5])
    with pytest.raises(InputError, match="MD5"):
        download_scoring_file("PGS000001", None)
    assert not list(catalog.cache.iterdir())
    path.write_bytes(original)
    assert download_scoring_file("PGS000001", None).read_bytes() == original


def test_unknown_id_or_missing_checksum_is_rejected(catalog):
    with pytest.raises(InputError, match=r"PGS999999.*404.*Check the ID"):
        download_scoring_file("PGS999999", "GRCh37")
    (catalog.directory / f"{FILES[None]}.md5").unlink()
    with pytest.raises(InputError, match="cannot be downloaded"):
        download_scoring_file("PGS000001", None)


def test_unwritable_cache_error_names_the_environment_variable(catalog):
    catalog.cache.parent.write_text("a file")
    with pytest.raises(InputError, match="PRSFLOW_CACHE"):
        download_scoring_file("PGS000001", None)


def test_catalog_id_requires_a_full_match():
    assert is_catalog_id("PGS000001")
    assert not any(map(is_catalog_id, ["PGS1", "PGS000001.txt.gz", "data/PGS000001", "PGS000001\n"]))


def test_server_errors_are_retried(catalog):
    url_path = f"/scores/PGS000001/ScoringFiles/{FILES[None]}"
    catalog.errors.update({url_path: 503, f"{url_path}.md5": 503})
    assert (
        download_scoring_file("PGS000001", None).read_bytes()
        == (catalog.directory / FILES[None]).read_bytes()
    )
    assert len(catalog.requests) == 4


def test_validating_a_catalog_id_downloads_nothing(catalog):
    assert validate_scoring_file(create_scoring_file_input("PGS000001")).code == "catalog_score"
    assert not catalog.requests


def test_score_command_downloads_a_catalog_id(tmp_path):
    scores = run_score(
        tmp_path, ["PGS000001"], write_vcf(tmp_path, ["1 1000 rs1 G A 0/1 1/1"]), genome_build="GRCh38"
    )
    assert scores["PGS000001"].tolist() == [3, 6]
