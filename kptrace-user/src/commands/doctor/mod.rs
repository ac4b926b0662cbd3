//! Says what this kernel, these permissions and this cluster allow, and what to change.
//!
//! It attaches nothing and adds no table. `watch` decides with the same functions.

mod api;
mod evidence;
mod permissions;
mod proxy;
mod view;

use anyhow::{Context, Result};
use kubernetes::Sources;
use linux::{netlink::Socket, node::links};

pub use view::{write_json, write_text};

/// The answer to one question.
#[derive(Debug)]
pub struct Finding {
    pub check: Check,
    pub state: State,
    pub summary: String,
    pub fix: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum Check {
    Kernel,
    Btf,
    Capabilities,
    Lockdown,
    Namespace,
    Tracepoints,
    DropReasons,
    DropFunctions,
    Conntrack,
    Hooks,
    RuleTrace,
    LeftoverTable,
    Backends,
    RuleText,
    Proxy,
    Api,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::AsRefStr)]
#[strum(serialize_all = "lowercase")]
pub enum State {
    Ok,
    /// `watch` runs, and says less.
    Limited,
    /// `watch` cannot run, or would not see the node.
    Failed,
    /// It could not be tried, because of another finding.
    Unknown,
}

pub async fn examine(sources: &Sources) -> Result<Vec<Finding>> {
    let links = links::read(&mut Socket::new()).context("cannot list this node's devices")?;
    let api = api::examine(sources, &links).await?;
    let (mut findings, kernel) = evidence::kernel();
    findings.extend([permissions::capabilities(), permissions::lockdown(), permissions::namespace(&links)]);
    findings.extend(kernel.iter().flat_map(evidence::sources));
    findings.extend(evidence::leftover_tables());
    findings.extend(proxy::examine(&links));
    findings.push(api);
    Ok(findings)
}

impl Check {
    fn ok(self, summary: impl Into<String>) -> Finding {
        Finding { check: self, state: State::Ok, summary: summary.into(), fix: None }
    }

    fn unknown(self, summary: impl Into<String>) -> Finding {
        Finding { state: State::Unknown, ..self.ok(summary) }
    }

    fn limited(self, summary: impl Into<String>, fix: impl Into<String>) -> Finding {
        Finding { state: State::Limited, fix: Some(fix.into()), ..self.ok(summary) }
    }

    fn failed(self, summary: impl Into<String>, fix: impl Into<String>) -> Finding {
        Finding { state: State::Failed, ..self.limited(summary, fix) }
    }

    /// kptrace's errors name the cause in their first sentence, and what to do in the rest.
    fn failed_with(self, error: &anyhow::Error) -> Finding {
        let words = format!("{error:#}");
        match words.split_once(". ") {
            Some((cause, remedy)) => self.failed(cause, remedy),
            None => Finding { state: State::Failed, ..self.ok(words) },
        }
    }
}
