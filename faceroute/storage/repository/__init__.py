"""The repository: all queries on the database, as named methods that take and return typed rows.

Each module holds the queries of one aggregate. The repository stores ciphertext as it is given, and decrypts nothing.
"""

from faceroute.storage.repository.access import AccessQueries
from faceroute.storage.repository.gallery import GalleryQueries
from faceroute.storage.repository.ledger import LedgerQueries
from faceroute.storage.repository.restore import RestoreQueries
from faceroute.storage.repository.subjects import SubjectQueries


class Repository(GalleryQueries, SubjectQueries, LedgerQueries, AccessQueries, RestoreQueries):
    """One unit of work on one connection. `Database` creates it, and commits or rolls back at the end of its block.

    A method that locks rows holds the locks until then. SQLite locks no rows: its write transactions never overlap.
    """
