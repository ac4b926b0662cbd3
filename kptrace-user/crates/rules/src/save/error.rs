//! Why some text is not a dump.

use std::fmt;

use model::{facts::rules::Rule, text::printable};

#[derive(Clone, Debug, PartialEq)]
pub enum ParseError {
    /// `line` counts from 1, and `found` is how it starts.
    Unexpected { line: usize, expected: Expected, found: String },
    /// Output of `iptables -L`, which hides devices and tables, with the rules that it does show.
    Listing { line: usize, rules: Vec<Rule> },
    /// Output of `nft list ruleset`.
    Nftables { line: usize },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Expected {
    Dump,
    TableName,
    Policy,
    Rule,
    EachTableOnce,
}

impl ParseError {
    pub(super) fn unexpected(line: usize, expected: Expected, found: &str) -> Self {
        const SHOWN: usize = 60;
        Self::Unexpected { line, expected, found: found.chars().take(SHOWN).collect() }
    }
}

impl fmt::Display for ParseError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unexpected { line, expected, found } => {
                write!(f, "line {line}: found `{}`, but expected {expected}", printable(found))
            }
            Self::Listing { line, .. } => {
                write!(f, "line {line}: found the output of `iptables -L`, but expected that of `iptables-save`")
            }
            Self::Nftables { line } => {
                write!(f, "line {line}: found native nftables rules, but expected the output of `iptables-save`")
            }
        }
    }
}

impl std::error::Error for ParseError {}

impl fmt::Display for Expected {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Dump => "the output of `iptables-save` or `iptables -S`, with lines like `*nat` or `-A FORWARD …`",
            Self::TableName => "one of the tables filter, nat, mangle, raw and security",
            Self::Policy => "a chain and its policy, ACCEPT or DROP",
            Self::Rule => "a whole rule (`-A CHAIN …`) or a chain; was a long line wrapped, or were lines left out?",
            Self::EachTableOnce => "each table once; put each node's and each backend's dump in a file of its own",
        })
    }
}
