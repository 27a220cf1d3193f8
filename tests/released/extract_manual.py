"""Write manual-8105488.json: the code blocks and documented names of that release. Never regenerate it.

Run it in a clone: `python tests/released/extract_manual.py`.
"""

import json
import re
import subprocess
from pathlib import Path

RELEASE = "8105488"
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def run_git(*arguments):
    return subprocess.run(["git", *arguments], capture_output=True, encoding="utf-8", check=True).stdout


def extract_code_blocks(page_text):
    return [
        {"language": language, "lines": code.splitlines()}
        for language, code in CODE_BLOCK.findall(page_text)
        if language in {"python", "sh", "toml"}
    ]


def extract_command_usages(page_text):
    """Return each command's arguments and options as commands.md spells them, with their defaults."""
    sections = [section.split("\n", 1) for section in page_text.split("\n## ")[1:]]
    return {
        name: dict(re.findall(r"^\| `(.+?)` \| (.*?) ?\|", body, re.MULTILINE)) for name, body in sections
    }


if __name__ == "__main__":
    paths = run_git("ls-tree", "-r", "--name-only", "--full-tree", RELEASE).split()
    page_paths = [path for path in paths if path.endswith(".md") and path != "docs/results.md"]
    pages = {path: run_git("show", f"{RELEASE}:{path}") for path in page_paths}
    manual = {
        "pages": {path: blocks for path, text in pages.items() if (blocks := extract_code_blocks(text))},
        "commands": extract_command_usages(pages["docs/commands.md"]),
    }
    output_path = Path(__file__).with_name(f"manual-{RELEASE}.json")
    output_path.write_text(json.dumps(manual, indent=1, ensure_ascii=False) + "\n", "utf-8")
