//! How an agent that cannot reach the API server asks it through its client.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{frozen::As, recording::Base64};

/// A line of the agent's stderr, since its stdout may be a command's output.
#[derive(Debug, Serialize, Deserialize)]
pub struct Get {
    pub get: String,
    pub number: u64,
}

/// An answer is a status, any number of parts of the body, and an end. It may break off at any point.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Piece {
    Status(u16),
    Body(#[serde(with = "As::<Base64>")] Bytes),
    End {},
    Broken(String),
}
