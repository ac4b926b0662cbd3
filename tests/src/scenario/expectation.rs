//! What kptrace must say about a scenario's connection.

use std::{collections::BTreeMap, fmt};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::pattern;
use crate::{cluster::Mode, host::vm::Kernel};

/// What a watch may add to the node.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Evidence {
    Default,
    Trace,
    NoHooks,
}

impl Evidence {
    pub const ALL: [Self; 3] = [Self::Default, Self::Trace, Self::NoHooks];

    pub fn flag(self) -> Option<&'static str> {
        match self {
            Self::Default => None,
            Self::Trace => Some("--trace-rules"),
            Self::NoHooks => Some("--no-hooks"),
        }
    }

    pub fn conflicts_with(self, arguments: &[String]) -> bool {
        self == Self::Trace && arguments.iter().any(|argument| argument == "--read-only")
    }
}

impl fmt::Display for Evidence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.flag().unwrap_or("default flags"))
    }
}

#[derive(Clone, Debug, Deserialize)]
pub struct Expectation {
    /// For a dotted path into the record, words that the text under it must have, in any case.
    #[serde(default)]
    contains: BTreeMap<String, Vec<String>>,
    /// Whose rule it is, which the cause must say.
    rule_owner: Option<String>,
    #[serde(default)]
    notes: Vec<String>,
    #[serde(default)]
    forbidden_notes: Vec<String>,
    /// The cause's code with `--no-hooks`, where that is too little evidence for the same one.
    code_without_hooks: Option<String>,
    /// What `--no-hooks` says when the kernel has skipped the tracepoints in a timer. With hooks, that changes nothing.
    after_skip: Option<Lesser>,
    /// Every scenario has to say what the cause is, or that there is none.
    cause: Value,
    /// The other fields of the record, as a [`pattern`].
    #[serde(flatten)]
    record: Value,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Lesser {
    outcome: Option<String>,
    cause: Option<Value>,
}

impl Expectation {
    /// What can be expected of a watch in this mode, on this machine or in a virtual one.
    pub fn resolve(&self, mode: Mode, kernel: Option<Kernel>, evidence: Evidence) -> Self {
        let mut expectation = self.clone();
        if let Some(backend) = expectation.record.pointer_mut("/rule/backend").filter(|name| *name == "iptables") {
            *backend = format!("iptables-{}", mode.iptables_backend()).into();
        }
        // The trace or the rule's counter must confirm it, and of the lab's nftables rules only ebtables' have one.
        // Beside legacy tables, a guard refuses the trace.
        let is_traced =
            evidence == Evidence::Trace && mode != Mode::IptablesLegacy && kernel.is_none_or(Kernel::has_rule_trace);
        if expectation.is_firewalls_verdict() && expectation.cause["certainty"].is_null() {
            let rule = &expectation.record["rule"];
            let is_confirmed = is_traced || rule["backend"] != "nftables" || rule["table"] == "filter";
            expectation.cause["certainty"] = if is_confirmed { "observed" } else { "inferred" }.into();
        }
        if evidence != Evidence::NoHooks {
            (expectation.code_without_hooks, expectation.after_skip) = (None, None);
        }
        if let Some(cause) = expectation.cause.as_object_mut().filter(|_| kernel.is_some()) {
            cause.entry("certainty").or_insert("observed".into());
        }
        // Only netfilter programs see a packet in a hook.
        if let Some(path) = expectation.record.get_mut("path").and_then(Value::as_array_mut)
            && kernel.is_some_and(|kernel| !kernel.has_netfilter_programs())
        {
            path.retain(|step| step["place"].as_str().is_none_or(|place| place != place.to_uppercase()));
        }
        expectation
    }

    pub fn depends_on_a_timer(&self) -> bool {
        self.after_skip.is_some()
    }

    pub fn after_skip(&self) -> Self {
        let (mut expectation, Some(lesser)) = (self.clone(), &self.after_skip) else { return self.clone() };
        if let Some(outcome) = &lesser.outcome {
            expectation.record["outcome"] = outcome.as_str().into();
        }
        if let Some(cause) = &lesser.cause {
            expectation.cause = cause.clone();
        }
        expectation
    }

    /// The cause's code and certainty, in words.
    pub fn verdict(&self) -> (String, String) {
        let word = |field: &str| self.cause[field].as_str().unwrap_or("none").to_owned();
        (word("code"), word("certainty"))
    }

    /// Whether it requires the rule of the node's by which a firewall stopped a packet.
    fn is_firewalls_verdict(&self) -> bool {
        let is_firewalls =
            ["firewall-drop", "firewall-reject", "network-policy"].iter().any(|it| self.cause["code"] == *it);
        is_firewalls && self.record["rule"]["chain"].is_string()
    }

    /// What must hold with less evidence: the same outcome and cause, and no other rule.
    pub fn check_gist(&self, attempt: &Value) -> Result<()> {
        let chain = attempt.pointer("/rule/chain").map(|_| "/rule/chain");
        let mut expected = self.record.clone();
        expected["cause"] = self.cause.clone();
        if let Some(code) = &self.code_without_hooks {
            expected["cause"]["code"] = code.as_str().into();
            ensure!(attempt["cause"]["certainty"] == "inferred", "a lesser cause must be inferred");
        }
        for field in ["/outcome", "/cause/code"].into_iter().chain(chain) {
            let Some(wanted) = expected.pointer(field) else { continue };
            pattern::require(wanted, attempt.pointer(field).unwrap_or(&Value::Null)).context(field)?;
        }
        ensure!(self.cause.is_object() || attempt["cause"].is_null(), "the attempt has a cause");
        Ok(())
    }

    pub fn check(&self, attempt: &Value) -> Result<()> {
        let mut record = self.record.clone();
        record["cause"] = self.cause.clone();
        let mut problems = pattern::differences(&record, attempt);

        let words = self.contains.iter().flat_map(|(path, words)| words.iter().map(move |word| (path.as_str(), word)));
        for (path, word) in words.chain(self.rule_owner.iter().map(|owner| ("cause", owner))) {
            let text = pattern::text(path.split('.').fold(attempt, |value, field| &value[field]));
            if !text.to_lowercase().contains(&word.to_lowercase()) {
                problems.push(format!(".{path}: does not mention `{word}`"));
            }
        }

        let has_note =
            |code: &&String| attempt["notes"].as_array().into_iter().flatten().any(|note| note["code"] == **code);
        problems.extend(self.notes.iter().filter(|code| !has_note(code)).map(|code| format!(".notes: lacks {code}")));
        problems.extend(self.forbidden_notes.iter().filter(has_note).map(|code| format!(".notes: has {code}")));

        if attempt["cause"].is_object() {
            for field in ["/summary", "/evidence/0", "/fix/summary"] {
                if attempt["cause"].pointer(field).and_then(Value::as_str).is_none_or(str::is_empty) {
                    problems.push(format!(".cause: has no {field}"));
                }
            }
        }
        ensure!(problems.is_empty(), "the attempt is not as expected:\n{}", problems.join("\n"));
        Ok(())
    }
}
