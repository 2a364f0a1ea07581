import runpy
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"
StoreBackend = runpy.run_path(str(EXAMPLES / "store_backend.py"))["StoreBackend"]
