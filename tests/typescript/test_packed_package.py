"""Runs agents/typescript/test/integration against the packed package, with a real tracker and the real clients."""

import re
import shutil

from tests.support.typescript import PACKAGE_DIRECTORY, create_project, run_program

DOCUMENTS = (PACKAGE_DIRECTORY / "README.md", PACKAGE_DIRECTORY.parents[1] / "docs" / "typescript.md")


def test_packed_package_passes_its_integration_tests_and_runs_its_docs(node, tracker, scripted_provider, tmp_path):
    project_directory = create_project(tmp_path)
    shutil.copytree(PACKAGE_DIRECTORY / "test" / "integration", project_directory / "test")
    env = tracker.agent_env | scripted_provider.env | {"BILL_URL": scripted_provider.bill_url}
    output = run_program("node", "--test", "--test-isolation=none", "test/*.test.ts", cwd=project_directory, env=env)
    assert re.search(r"\bpass [1-9]", output)

    examples = [block for path in DOCUMENTS for block in re.findall(r"```ts\n(.*?)```", path.read_text(), re.DOTALL)]
    paths = [project_directory / f"example{index}.ts" for index in range(len(examples))]
    for path, example in zip(paths, examples, strict=True):
        path.write_text(example)
    compiler_options = ("--noEmit", "--strict", "--skipLibCheck", "--module", "nodenext", "--types", "node")
    run_program(PACKAGE_DIRECTORY / "node_modules" / ".bin" / "tsc", *compiler_options, *paths, cwd=project_directory)
    imports = "".join(f"await import('./{path.name}');" for path in paths)
    run_program("node", "--eval", imports, cwd=project_directory, env=env)
    assert tracker.get("/runs", agent="research-bot")["results"]
    tracker.verify()
