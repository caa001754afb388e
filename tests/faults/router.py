"""`kvbaton router`, but with no preference between links.

The tests slow links down to catch a request in mid-transfer. A router remembers that for two minutes, and
would keep a later test's requests from the worker that is to be struck. It still measures every link.
"""

import sys
from unittest import mock

from kvbaton.cli.main import main
from kvbaton.router.policy.speeds import Speeds

if __name__ == "__main__":
    sys.argv.insert(1, "router")
    with mock.patch.object(Speeds, "link", None):  # which fails if that is renamed
        main()
