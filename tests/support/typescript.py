"""The TypeScript SDK's package, packed and installed as a user would."""

import shutil
import subprocess
from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).parents[2] / "agents" / "typescript"
CLIENT_PACKAGES = ("openai", "@anthropic-ai/sdk", "ai", "@ai-sdk/openai", "@ai-sdk/anthropic", "zod", "@types/node")


def run_program(*arguments, cwd, env=None):
    """Run a program, assert that it succeeded, and return its output."""
    result = subprocess.run(arguments, cwd=cwd, env=env, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def create_project(directory):
    """Return a new project that has the tarball of `npm pack`, and links to the client libraries."""
    source_directory = directory / "package"
    shutil.copytree(PACKAGE_DIRECTORY, source_directory, ignore=shutil.ignore_patterns("node_modules", "dist"))
    (source_directory / "node_modules").symlink_to(PACKAGE_DIRECTORY / "node_modules")
    tarball_name = run_program("npm", "pack", "--silent", cwd=source_directory).strip()

    project_directory = directory / "project"
    project_directory.mkdir()
    (project_directory / "package.json").write_text('{"type": "module"}')
    options = ("--prefer-offline", "--no-audit", "--no-fund", "--no-update-notifier")
    run_program("npm", "install", *options, source_directory / tarball_name, cwd=project_directory)
    for name in CLIENT_PACKAGES:
        link = project_directory / "node_modules" / name
        link.parent.mkdir(exist_ok=True)
        link.symlink_to(PACKAGE_DIRECTORY / "node_modules" / name)
    return project_directory
