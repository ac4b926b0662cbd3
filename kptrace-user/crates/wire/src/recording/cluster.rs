//! A cluster's recording: what each agent said and when, from which the merge can be made again.

use std::io::Write;

use anyhow::{Result, ensure};
use model::time::{Clock, Moment};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use smol_str::SmolStr;

use super::lines::{Lines, Next};
use crate::{
    frozen::As,
    line::{append_json, keyed, parse},
    net,
    protocol::{MAX_MESSAGE, Message},
};

pub const FORMAT: &str = "kptrace-cluster-recording";
const VERSION: u32 = 1;
const MAX_LINE: usize = MAX_MESSAGE + (1 << 20);

#[derive(Serialize, Deserialize)]
struct Header {
    format: String,
    version: u32,
    #[serde(with = "As::<net::Clock>")]
    clock: Clock,
    nodes: Vec<SmolStr>,
}

/// With no message, a node that has joined, a tick or the end.
#[derive(Deserialize)]
pub struct Line<M = Message> {
    #[serde(with = "As::<net::Moment>")]
    pub at: Moment,
    /// An index into the header's nodes, followed by those that have joined.
    #[serde(default)]
    pub node: usize,
    pub said: Option<M>,
    pub joined: Option<SmolStr>,
    #[serde(default)]
    end: bool,
}

// Names and numbers always have a JSON form, and writing to a `Vec` cannot fail.

pub fn write_header(clock: Clock, nodes: Vec<SmolStr>, out: &mut Vec<u8>) {
    let _ = append_json(&Header { format: FORMAT.into(), version: VERSION, clock, nodes }, out);
}

/// `message` is JSON, as the agent wrote it.
pub fn write_message(at: Moment, node: usize, message: &[u8], out: &mut Vec<u8>) {
    let _ = write!(out, r#"{{"at":{},"node":{node},"said":"#, at.0);
    out.extend([message.trim_ascii(), b"}\n"].into_iter().flatten());
}

pub fn write_joined(at: Moment, node: &str, out: &mut Vec<u8>) {
    let _ = append_json(&serde_json::json!({"at": at.0, "joined": node}), out);
}

pub fn write_tick(at: Moment, out: &mut Vec<u8>) {
    let _ = writeln!(out, r#"{{"at":{}}}"#, at.0);
}

pub fn write_end(at: Moment, out: &mut Vec<u8>) {
    let _ = writeln!(out, r#"{{"at":{},"end":true}}"#, at.0);
}

pub struct Reader {
    lines: Lines,
    pub clock: Clock,
    pub nodes: Vec<SmolStr>,
    /// How many lines so far held something that this release does not know.
    pub unknown_lines: usize,
    has_ended: bool,
}

impl Reader {
    pub fn open(lines: Lines) -> Result<Self> {
        let Header { clock, nodes, .. } = lines.header(FORMAT, VERSION)?;
        Ok(Self { lines, clock, nodes, unknown_lines: 0, has_ended: false })
    }

    pub fn read(&mut self) -> Result<Next<Line>> {
        while !self.has_ended {
            let parse_any = |text: &[u8]| {
                parse(text).map(Some).or_else(|_| {
                    let known = parse_known(text)?;
                    self.unknown_lines += 1;
                    Ok(known)
                })
            };
            let Some(line) = self.lines.next(MAX_LINE, parse_any)? else { return Ok(Next::Cut) };
            if let Some(line) = line {
                ensure!(line.node < self.nodes.len(), "line {} is of an unknown node", self.lines.number);
                self.nodes.extend(line.joined.clone());
                self.has_ended = line.end;
                return Ok(Next::Line(line));
            }
        }
        Ok(Next::End)
    }
}

/// As much of the line as this release knows. One without a time is of a later kind.
fn parse_known(text: &[u8]) -> serde_json::Result<Option<Line>> {
    if !parse::<Map<String, Value>>(text)?.contains_key("at") {
        return Ok(None);
    }
    let Line { at, node, said, joined, end } = parse::<Line<Map<String, Value>>>(text)?;
    let said = said.map(|said| Message::as_far_as_known(keyed(said))).transpose()?.flatten();
    Ok(Some(Line { at, node, said, joined, end }))
}
