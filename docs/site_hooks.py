"""MkDocs hooks that add the Markdown files outside docs/ to the site, and generate the Python reference."""

import posixpath
import re
from pathlib import Path

import handful

REPOSITORY_ROOT = Path(__file__).parents[1]
PAGE_BY_SOURCE_PATH = {
    "README.md": "index.md",
    "CHANGELOG.md": "changelog.md",
    "encoders/README.md": "encoders.md",
}
SOURCE_PATH_BY_PAGE = {page: path for path, page in PAGE_BY_SOURCE_PATH.items()}
RELATIVE_LINK_PATH = re.compile(r"(?<=\]\()[^:)#]+(?=[#)])")

# A name whose top-level module is not listed goes in the last section.
MODULES_BY_SECTION = {
    "Classifiers": ["classifier"],
    "Reports and export": ["api", "report", "explain", "export", "inference"],
    "Encoders and heads": ["encoders", "heads"],
    "Data sets and evaluation": ["datasets", "evaluation"],
    "Training": ["training"],
    "Plugins and errors": [],
}
# These are only returned, so `handful.__all__` lacks them.
RETURN_TYPES_BY_SECTION = {
    "Reports and export": [
        "report.metrics.ReportMetrics",
        "explain.saliency.Explanation",
        "export.exporter.Agreement",
        "export.onnx_model.OnnxModel",
    ]
}
# The other members of these classes are internal. Any other class shows every member that has a docstring.
PUBLIC_MEMBERS_BY_CLASS = {
    "Dataset": ["images"],
    "Encoder": ["from_module"],
    "Head": ["fit", "score", "get_variants"],
    "Support": ["means", "counts"],
}


def on_files(files, config):
    from mkdocs.structure.files import File  # The tests load this module without MkDocs.

    for source_path, page in PAGE_BY_SOURCE_PATH.items():
        files.append(File.generated(config, page, abs_src_path=str(REPOSITORY_ROOT / source_path)))
    return files


def on_page_markdown(markdown, page, **_):
    """Rewrite links from repository paths to site paths, and append the reference to its page."""
    source_path = SOURCE_PATH_BY_PAGE.get(page.file.src_uri, f"docs/{page.file.src_uri}")

    def convert_link(match):
        target_path = posixpath.normpath(posixpath.join(posixpath.dirname(source_path), match[0]))
        return PAGE_BY_SOURCE_PATH.get(target_path, target_path.removeprefix("docs/"))

    markdown = RELATIVE_LINK_PATH.sub(convert_link, markdown)
    return markdown + build_reference() if page.file.src_uri == "reference.md" else markdown


def build_reference():
    """Return a mkdocstrings directive for each name in `handful.__all__`, under section headings."""
    directives_by_section = {section: [] for section in MODULES_BY_SECTION}
    for name in sorted(handful.__all__):  # Classes come before functions.
        module = handful._MODULE_BY_NAME.get(name, "").removeprefix("handful.").partition(".")[0]
        sections = [section for section, modules in MODULES_BY_SECTION.items() if module in modules]
        directive = f"::: handful.{name}\n"
        if name in PUBLIC_MEMBERS_BY_CLASS:
            directive += f"    options:\n      members: {PUBLIC_MEMBERS_BY_CLASS[name]}\n"
        directives_by_section[(sections or list(MODULES_BY_SECTION))[-1]].append(directive)
    for section, paths in RETURN_TYPES_BY_SECTION.items():
        directives_by_section[section] += [f"::: handful.{path}\n" for path in paths]
    return "".join(
        "\n".join([f"\n## {section}\n", *directives]) for section, directives in directives_by_section.items()
    )
