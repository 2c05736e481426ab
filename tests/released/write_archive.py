"""Write a release's galleries, backups and template to an archive, with the values that the release reports for them.

Run it with the Python of that release, outside the repository:

    python write_archive.py BUNDLE_DIRECTORY EMPTY_POSTGRESQL_URL ARCHIVE.tar.xz

It must use only the interface that every release documents, whatever the current code calls things.
"""

import json
import os
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import closing
from pathlib import Path

import psycopg

import faceroute
from faceroute.gallery.backup import backup

ORL = Path(faceroute.__file__).parent / "data" / "orl"
MASTER_KEY = "a master key for released galleries of sample faces"
PHOTOS_BY_SUBJECT = {
    "ada": ["s5/1.png", "s5/2.png"],
    "Zoë 007": ["s7/1.png"],
    "duplicate": ["s7/3.png"],
    "suspended": ["s8/1.png"],
    "erased": ["s9/1.png"],
}
COMPARISONS = [("s5/3.png", "ada"), ("s12/1.png", "ada"), ("s7/9.png", "Zoë 007"), ("s2/1.png", "Zoë 007")]


def summarize_result(result):
    return {"decision": result.decision, "route": result.route, "llr": result.llr}


def suspend_route(database, fingerprint, route, reason):
    """Insert a row into the documented table `suspensions`, because no release documents a call for it."""
    statement = "INSERT INTO suspensions (bundle, route, time, reason) VALUES (?, ?, ?, ?)"
    if isinstance(database, Path):
        connection = sqlite3.connect(database)
    else:
        connection = psycopg.connect(database)
        statement = statement.replace("?", "%s")
    with closing(connection):
        connection.execute(statement, (fingerprint, route, time.time(), reason))
        connection.commit()


def write_gallery(bundle_directory, database, output_directory):
    """The backup `before.faceroute` precedes the security decisions, and `after.faceroute` follows them."""
    output_directory.mkdir()
    with faceroute.open_gallery(database, bundle_directory, recheck_share=0) as gallery:
        for subject_id, names in PHOTOS_BY_SUBJECT.items():
            gallery.enrol(subject_id, [ORL / name for name in names])
        if hasattr(gallery, "describe"):
            gallery.describe("ada", "Ada Lovelace", {"floor": "2"})
        secrets = {name: gallery.keys.create(name, "verify", scores=True) for name in ("valid", "revoked")}
        caller = gallery.keys.authenticate(secrets["valid"])
        results = []
        for probe, subject_id in COMPARISONS:
            result = gallery.verify(ORL / probe, subject_id, route="fusion", caller=caller)
            results.append({"probe": probe, "subject": subject_id} | summarize_result(result))
        gallery.ledger.record_truth(result.id, False)
        gallery.verify(ORL / "s9/2.png", "erased")
        backup(output_directory / "before.faceroute", database)
        gallery.suspend("suspended")
        gallery.erase("erased")
        gallery.keys.revoke("revoked")
        suspend_route(database, gallery.status().bundle, "lda", "too many disagreements")
        backup(output_directory / "after.faceroute", database)
        expected = {
            "master_key": MASTER_KEY,
            "bundle": gallery.status().bundle,
            "subjects": [subject.as_dict() for subject in gallery.subjects()],
            "photos": PHOTOS_BY_SUBJECT,
            "keys": [key.as_dict() for key in gallery.keys.list()],
            "secrets": secrets,
            "audit": list(gallery.audit()),
            "results": results,
        }
    (output_directory / "expected.json").write_text(json.dumps(expected, indent=1))


def write_template(bundle_directory, output_directory):
    verifier = faceroute.load(bundle_directory)
    template = verifier.template([ORL / name for name in PHOTOS_BY_SUBJECT["ada"]])
    (output_directory / "template.bin").write_bytes(template.to_bytes())
    results = [
        {"probe": probe, "requested_route": route}
        | summarize_result(verifier.verify(ORL / probe, template, route=route))
        for probe in ("s5/3.png", "s12/1.png")
        for route in ("tiny", "fusion")
    ]
    expected = {"bundle": verifier.bundle.fingerprint, "photos": PHOTOS_BY_SUBJECT["ada"], "results": results}
    (output_directory / "template.json").write_text(json.dumps(expected, indent=1))


def dump_postgresql(url, path):
    """Write plain SQL, without the meta-commands and settings that depend on the version of `pg_dump`."""
    command = ["pg_dump", "--inserts", "--no-owner", "--no-privileges", url]
    lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines(keepends=True)
    path.write_text("".join(line for line in lines if not line.startswith(("\\", "SET ", "--"))))


def write_archive(bundle_directory, postgresql_url, archive_path):
    with tempfile.TemporaryDirectory() as home_directory, tempfile.TemporaryDirectory() as temporary_directory:
        os.environ.update(FACEROUTE_HOME=home_directory, FACEROUTE_MASTER_KEY=MASTER_KEY)
        output_directory = Path(temporary_directory)
        write_gallery(bundle_directory, output_directory / "sqlite" / "gallery.sqlite", output_directory / "sqlite")
        write_gallery(bundle_directory, postgresql_url, output_directory / "postgresql")
        dump_postgresql(postgresql_url, output_directory / "postgresql" / "gallery.sql")
        write_template(bundle_directory, output_directory)
        with tarfile.open(archive_path, "w:xz") as archive:
            archive.add(output_directory, ".")


if __name__ == "__main__":
    write_archive(*sys.argv[1:])
