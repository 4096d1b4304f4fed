from typescript.scripts.generate import OUTPUT_DIRECTORY, generate_files


def test_generated_files_are_current():
    stored_files = {path.name: path.read_text() for path in OUTPUT_DIRECTORY.iterdir()}
    assert stored_files == generate_files(), "Run: .venv/bin/python agents/typescript/scripts/generate.py"
