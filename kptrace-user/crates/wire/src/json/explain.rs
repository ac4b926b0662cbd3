//! The records of `kptrace explain`.

use serde::Serialize;

use super::{Address, Report, Service};

#[derive(Serialize)]
#[serde(tag = "type", rename = "attempt")]
pub struct PredictedPath<'a> {
    #[serde(flatten)]
    pub report: Report,
    pub probability: f64,
    pub assumptions: &'a [String],
    pub doubt: Option<String>,
    pub limits: &'a [String],
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "fragment")]
pub struct Fragment<'a> {
    pub port: u16,
    pub service: Service,
    pub endpoints: Vec<Address>,
    pub doubt: String,
    pub limits: &'a [String],
}
