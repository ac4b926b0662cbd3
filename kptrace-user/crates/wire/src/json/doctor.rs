//! The records of `kptrace doctor`.

use serde::Serialize;

#[derive(Serialize)]
#[serde(tag = "type", rename = "finding")]
pub struct Finding<'a> {
    pub node: &'a str,
    pub check: &'a str,
    pub state: &'a str,
    pub summary: &'a str,
    pub fix: Option<&'a str>,
}
