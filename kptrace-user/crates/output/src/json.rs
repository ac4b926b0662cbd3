//! One JSON object a line.

use std::io::{self, Write};

use model::report::{Record, Report, Status};
use schemars::JsonSchema;
use serde::Serialize;
use wire::line::write_json;

use super::{Stream, community_id::CommunityIds};

pub const SCHEMA: u32 = 1;

/// One line of `kptrace watch --output json` or `kptrace replay --output json`.
#[derive(Serialize, JsonSchema)]
#[schemars(title = "kptrace record")]
struct Line<'a> {
    #[schemars(extend("const" = SCHEMA))]
    schema: u32,
    #[serde(flatten)]
    body: Body<'a>,
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "lowercase")]
enum Body<'a> {
    Attempt {
        #[serde(flatten)]
        report: &'a Report,
        #[serde(flatten)]
        ids: CommunityIds,
    },
    Status(&'a Status),
}

pub struct Json;

impl Stream for Json {
    fn write(&mut self, record: &Record, out: &mut dyn Write) -> io::Result<()> {
        let body = match record {
            Record::Attempt(report) => Body::Attempt { report, ids: CommunityIds::of(report) },
            Record::Status(status) => Body::Status(status),
            Record::Closed(_) => return Ok(()),
        };
        write_json(&Line { schema: SCHEMA, body }, out)
    }
}

/// A line of a command that has records of its own: `schema`, then the fields of `body`.
pub fn write_record(body: &impl Serialize, out: &mut dyn Write) -> io::Result<()> {
    #[derive(Serialize)]
    struct Versioned<T> {
        schema: u32,
        #[serde(flatten)]
        body: T,
    }
    write_json(&Versioned { schema: SCHEMA, body }, out)
}

#[cfg(test)]
mod tests {
    use std::{env, fs};

    use schemars::generate::SchemaSettings;
    use serde_json::Value;

    fn schema() -> Value {
        SchemaSettings::draft2020_12().for_serialize().into_generator().into_root_schema_for::<super::Line>().into()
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
        let (manual, schema) = (include_str!("../../../../docs/json.md"), schema());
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
