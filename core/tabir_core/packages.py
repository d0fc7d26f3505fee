"""The import packages that Tabir consists of, for code that must tell them from the user's."""

PACKAGES = (
    "tabir",
    "tabir_audit",
    "tabir_simulation",
    "tabir_deployment",
    "tabir_web",
    "tabir_tasks",
    "tabir_server",
    "tabir_client",
    "tabir_strategies",
    "tabir_ingest",
    "tabir_core",
)
