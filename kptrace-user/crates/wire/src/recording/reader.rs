//! Reads a recording's lines back into inputs.

use anyhow::{Context, Result, anyhow, bail, ensure};
use model::{
    coverage::Coverage,
    event::{PacketEvent, RuleHit},
    facts::{Fact, Query},
    input::{Input, Start},
    time::Moment,
};
use serde::Deserialize;
use serde_json::Value;

use crate::recording::{
    FORMAT, Header, Line, MAX_LINE, VERSION,
    lines::{Lines, without_position},
};

pub struct Reader {
    lines: Lines,
    pub coverage: Option<Coverage>,
    event: Option<PacketEvent>,
    hit: Option<RuleHit>,
    /// How many facts had a shape that this release does not know.
    pub unknown_facts: usize,
}

pub enum Next {
    Input(Input),
    End,
    /// The file stops short of its end line.
    Cut,
}

impl Reader {
    /// `lines` is at the first line.
    pub fn open(lines: Lines) -> Result<(Self, Start)> {
        let Header { start, coverage, .. } = parse_header(&lines.line)?;
        Ok((Self { lines, coverage, event: None, hit: None, unknown_facts: 0 }, start))
    }

    pub fn next(&mut self) -> Result<Next> {
        loop {
            if !self.lines.advance(MAX_LINE)? {
                return Ok(Next::Cut);
            }
            let number = self.lines.number;
            let line = match parse(&self.lines.line) {
                Ok(line) => line,
                Err(error) => match serde_json::from_slice(&self.lines.line) {
                    Ok(Unknown::Fact { query, read_at }) => {
                        self.unknown_facts += 1;
                        let Ok(query) = Query::deserialize(query) else { continue };
                        Line::Fact(Fact { query, read_at, answer: None })
                    }
                    Err(_) if !self.lines.advance(MAX_LINE)? => return Ok(Next::Cut),
                    Err(_) => bail!("line {number} is damaged: {}", without_position(&error)),
                },
            };
            let incomplete = |field| anyhow!("line {number} is damaged: it has no `{field}`");
            return Ok(Next::Input(match line {
                Line::Seen(changes) => {
                    let event = changes.apply(self.event.as_ref()).map_err(incomplete)?;
                    Input::Packet(self.event.insert(event).clone())
                }
                Line::Hit(changes) => {
                    let hit = changes.apply(self.hit.as_ref()).map_err(incomplete)?;
                    Input::Hit(self.hit.insert(hit).clone())
                }
                Line::Fact(fact) => Input::Fact(fact),
                Line::Lost { loss, from, to } => Input::Lost { loss, from, to },
                Line::Evidence(change) => Input::Evidence(change),
                Line::ApiBack {} => Input::ApiBack,
                Line::ApiLost { reason } => Input::ApiLost(reason),
                Line::Clock(clock) => Input::Clock(clock),
                Line::Tick(now) => Input::Tick(now),
                Line::Stop {} => Input::Stop,
                Line::End {} if self.lines.advance(MAX_LINE)? => {
                    bail!("line {} comes after the end; give each recording as a file of its own", self.lines.number)
                }
                Line::End {} => return Ok(Next::End),
            }));
        }
    }
}

/// What must still be readable of a fact whose question or answer is not.
#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Unknown {
    Fact { query: Value, read_at: Moment },
}

/// Checking a line's UTF-8 once is quicker than letting the parser check each string.
fn parse(line: &[u8]) -> serde_json::Result<Line> {
    str::from_utf8(line).map_or_else(|_| serde_json::from_slice(line), serde_json::from_str)
}

fn parse_header(line: &[u8]) -> Result<Header<Start>> {
    let first: Value = serde_json::from_slice(line).unwrap_or_default();
    if first["format"] != FORMAT {
        bail!(match line {
            _ if first["schema"].is_number() => "it holds JSON reports; a recording is made with `watch --write FILE`",
            [0x1f, 0x8b, ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] => "it is compressed; unpack it, or pipe it to `replay -`",
            _ if String::from_utf8_lossy(line).contains(FORMAT) => "its first line is cut short or damaged",
            _ => "it is not a recording, which is made with `watch --write FILE`",
        });
    }
    if let Some(version) = first["version"].as_u64().filter(|version| *version > VERSION.into()) {
        bail!("its format is version {version}, and this kptrace reads up to {VERSION}; use a newer kptrace");
    }
    let header = Header::<Start>::deserialize(first).context("its first line is damaged")?;
    ensure!(header.version == VERSION, "its first line is damaged: there is no format version {}", header.version);
    Ok(header)
}
