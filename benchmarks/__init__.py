"""Each module measures Tabir beside a peer, in one run: `python -m benchmarks.NAME`. Use an idle machine."""

import os

os.environ |= {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1", "RAY_USAGE_STATS_ENABLED": "0"}
