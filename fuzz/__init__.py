"""Coverage-guided fuzzing of specc's parsers. See docs/limits.md.

A case is a JSON object, and a harness is a module with:
- `seeds(scratch)`, which makes valid cases;
- `check(case, scratch)`, which raises if a property fails, and says whether the parser accepted the case;
- `WORDS`, strings that mean something to the parser.
"""

HARNESSES = ("request_bodies", "model_output", "prompt_files", "export_archives", "artifacts")
