//! The parts of the JSON Schema that no Rust type gives.

use schemars::{Schema, SchemaGenerator, json_schema};

/// Codes are not listed, so that a schema that someone has saved still accepts a later release's.
pub fn code(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "string", "pattern": "^[a-z0-9]+(-[a-z0-9]+)*$"})
}

pub fn time(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "string", "format": "date-time"})
}

pub fn is_zero(count: &u64) -> bool {
    *count == 0
}
