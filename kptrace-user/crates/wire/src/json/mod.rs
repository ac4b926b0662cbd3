//! The JSON output of every command, schema 1. `docs/json.md` describes it.

mod attempt;
pub mod check;
mod culprit;
pub mod doctor;
pub mod explain;
pub mod ports;
mod schema;
mod status;
pub mod totals;
pub mod why;

use std::io::{self, Write};

use schemars::JsonSchema;
use serde::Serialize;

pub use self::{attempt::*, culprit::*, status::*};
use crate::line::write_json;
pub use crate::net::{Address, Backend, Family, Process};

const SCHEMA: u32 = 1;

/// Writes one line: `schema`, then the fields of `record`, which start with its `type`.
pub fn write_record(record: &impl Serialize, out: &mut dyn Write) -> io::Result<()> {
    write_json(&Line { schema: SCHEMA, record }, out)
}

/// One line of `kptrace watch --output json` or `kptrace replay --output json`.
#[derive(Serialize, JsonSchema)]
#[schemars(title = "kptrace record")]
struct Line<R> {
    #[schemars(extend("const" = SCHEMA))]
    schema: u32,
    #[serde(flatten)]
    record: R,
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum Record<'a> {
    Attempt {
        #[serde(flatten)]
        report: &'a Report,
        #[serde(flatten)]
        ids: CommunityIds,
    },
    Status(&'a Status),
}

#[derive(Serialize, JsonSchema)]
pub struct CommunityIds {
    /// The Community ID of the connection as it arrived.
    pub community_id: String,
    /// The Community ID of the connection as this node rewrote it, if it did.
    pub nat_community_id: Option<String>,
}

#[cfg(test)]
mod tests {
    use std::{env, fs};

    use schemars::generate::SchemaSettings;
    use serde_json::Value;

    fn schema() -> Value {
        SchemaSettings::draft2020_12()
            .for_serialize()
            .into_generator()
            .into_root_schema_for::<super::Line<super::Record>>()
            .into()
    }

    #[test]
    fn the_published_schema_is_that_of_the_types() {
        let (path, schema) =
            (concat!(env!("CARGO_MANIFEST_DIR"), "/../../../docs/schema.json"), format!("{:#}\n", schema()));
        if env::var_os("UPDATE_SCHEMA").is_some() {
            fs::write(path, &schema).unwrap();
        }
        assert!(fs::read_to_string(path).unwrap() == schema, "run `UPDATE_SCHEMA=1 cargo test published_schema`");
    }

    #[test]
    fn the_manual_names_every_field() {
        let (manual, schema) = (include_str!("../../../../../docs/json.md"), schema());
        let mut pending = vec![&schema];
        while let Some(value) = pending.pop() {
            for field in value["properties"].as_object().into_iter().flat_map(|fields| fields.keys()) {
                assert!(manual.contains(&format!("`{field}`")), "docs/json.md does not name `{field}`");
            }
            pending.extend(value.as_object().into_iter().flat_map(|fields| fields.values()));
            pending.extend(value.as_array().into_iter().flatten());
        }
    }
}
