"""A MkDocs hook. The site has the checkout's layout, so that a link works both there and on a page's source."""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parent.parent
PATTERNS = ("README.md", "CHANGELOG.md", "docs/*.*", "recipes/**/*.*", "examples/**/*.*")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    of_theme = [file for file in files if file.src_dir != config.docs_dir]
    paths = [path for pattern in PATTERNS for path in ROOT.glob(pattern) if path.suffix != ".pyc"]
    places = str(ROOT), config.site_dir, config.use_directory_urls
    return Files([*of_theme, *(File(str(path.relative_to(ROOT)), *places) for path in paths)])
