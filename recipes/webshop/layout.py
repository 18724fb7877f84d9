"""What a data folder holds. The names are those of Agent-R1's release, which lacks only the index."""

STORE = "products.sqlite"
GOALS = "goals.json"
INDEX = "search_index"
TASK_FILES = {"train": "train.parquet", "test": "test.parquet"}
RELEASE_FOLDER = "webshop_full"
RELEASE_MEGABYTES = 9700
