//! Why some text is not a dump.

use std::fmt;

use model::{facts::rules::Rule, text::printable};

#[derive(Clone, Debug, PartialEq)]
pub enum ParseError {
    /// `line` counts from 1, and `found` is how it starts.
    Unexpected { line: usize, expected: Expected, found: String },
    /// A part of the output of `iptables -L`, or one without devices, with the rules that it does show.
    Listing { line: usize, rules: Vec<Rule> },
    /// The text ends at `line`, inside a table or chain of nft's that starts at `start`.
    Cut { line: usize, start: usize, block: String },
    /// The output of `nft -j` is damaged.
    Json { line: usize, cause: String },
    /// Two dumps have this table.
    TableTwice(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Expected {
    Dump,
    TableName,
    Policy,
    Rule,
    EachTableOnce,
    NftTable,
    NftChain,
    NftHook,
    NftRule,
}

impl ParseError {
    pub(crate) fn unexpected(line: usize, expected: Expected, found: &str) -> Self {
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
            Self::Cut { line, start, block } => {
                write!(
                    f,
                    "line {line}: the dump is cut short inside `{}`, which starts at line {start}",
                    printable(block)
                )
            }
            Self::Json { line, cause } => write!(f, "line {line}: the output of `nft -j` {cause}"),
            Self::TableTwice(name) => {
                write!(
                    f,
                    "an earlier file has the {} table too; give the dumps of one node, each once",
                    printable(name)
                )
            }
        }
    }
}

impl std::error::Error for ParseError {}

impl fmt::Display for Expected {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Dump => {
                "the output of `iptables-save`, `iptables -S` or `nft list ruleset`, with lines like `*nat`, \
                 `-A FORWARD …` or `table ip kube-proxy {`"
            }
            Self::TableName => "one of the tables filter, nat, mangle, raw and security",
            Self::Policy => "a chain and its policy, ACCEPT or DROP",
            Self::Rule => "a whole rule (`-A CHAIN …`) or a chain; was a long line wrapped, or were lines left out?",
            Self::EachTableOnce => "each table once; put each node's and each backend's dump in a file of its own",
            Self::NftTable => "`table FAMILY NAME {` before it, as `nft list ruleset` prints; is the start missing?",
            Self::NftChain => "a chain, a set or a map of the table; was a long line wrapped, or were lines left out?",
            Self::NftHook => "a base chain's type, hook and priority, as in `type filter hook input priority 0`",
            Self::NftRule => "a whole rule, indented as the others; was a long line wrapped, or were lines left out?",
        })
    }
}
