//! JSON Schemas for the types that reports borrow from modules which know nothing of schemas.

use schemars::{Schema, SchemaGenerator, json_schema};

use crate::facts::{
    cluster::Source,
    rules::{Backend, TableFamily},
};

/// A list of an enum's values that fails to compile when the enum gains one.
macro_rules! one_of {
    ($type:ident: $($value:ident),+) => {{
        let _is_complete = |value: $type| match value {
            $($type::$value)|+ => (),
        };
        json_schema!({"type": "string", "enum": [$($type::$value),+]})
    }};
}

pub fn source(_: &mut SchemaGenerator) -> Schema {
    one_of!(Source: Api, File, Rules)
}

pub fn backend(_: &mut SchemaGenerator) -> Schema {
    one_of!(Backend: Nftables, IptablesNft, IptablesLegacy)
}

pub fn table_family(_: &mut SchemaGenerator) -> Schema {
    one_of!(TableFamily: Inet, Ip, Ip6, Netdev, Bridge)
}

/// Codes are not listed, so that a schema that someone has saved still accepts a later release's.
pub fn code(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "string", "pattern": "^[a-z0-9]+(-[a-z0-9]+)*$"})
}

pub fn time(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "string", "format": "date-time"})
}

pub fn object_name(_: &mut SchemaGenerator) -> Schema {
    json_schema!({
        "type": "object",
        "properties": {"namespace": {"type": "string"}, "name": {"type": "string"}},
        "required": ["namespace", "name"],
    })
}

pub fn process(_: &mut SchemaGenerator) -> Schema {
    json_schema!({
        "type": ["object", "null"],
        "properties": {"pid": {"type": "integer", "minimum": 0}, "process": {"type": "string"}},
        "required": ["pid", "process"],
    })
}

pub fn is_zero(count: &u64) -> bool {
    *count == 0
}
