"""The record's JSON Schema: `python -m mkgc.audit.schema > docs/audit.schema.json`."""

import json

import msgspec

from mkgc.audit.record import Record


def generate_schema() -> str:
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return json.dumps(dialect | msgspec.json.schema(Record), indent=2)


if __name__ == "__main__":
    print(generate_schema())
