//! Tells a run in which the kernel withheld evidence from one in which kptrace was wrong.
//!
//! Some kernels run no tracepoint's program in certain tasks. A timer that interrupts such a task
//! then sends a SYN again, or gives up on ARP, and only netfilter's programs see it.

use std::fmt;

use anyhow::Result;
use rustix::process::Signal;
use serde_json::Value;

use crate::watch::{Output, Watch};

#[derive(Debug)]
struct Skipped;

impl fmt::Display for Skipped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the tracepoints missed a packet that netfilter's programs saw")
    }
}

/// A second run is enough, since a skip is rare, and a probe that is broken fails both.
pub fn repeat_if_skipped(mut run: impl FnMut() -> Result<()>) -> Result<()> {
    match run() {
        Err(error) if error.is::<Skipped>() => {
            eprintln!("a scenario runs again: {error:#}");
            run()
        }
        result => result,
    }
}

/// Like [`Watch::conclude`] for the only attempt, and marks a failure if its last record `shows_skip`.
pub fn conclude(
    mut watch: Watch,
    check: impl Fn(&Value) -> Result<()>,
    shows_skip: impl Fn(&Value) -> bool,
) -> Result<Output> {
    let check = |output: &Output| check(output.only_attempt()?);
    let Err(error) = watch.wait_until(check) else { return watch.stop(Signal::TERM, check) };
    let last = watch.stop(Signal::TERM, |_| Ok(()));
    let is_skipped = last.is_ok_and(|output| output.only_attempt().is_ok_and(shows_skip));
    Err(if is_skipped { error.context(Skipped) } else { error })
}

/// Whether the node made an ICMP error for a SYN that it was never seen to drop, as it always does.
pub fn lacks_the_timers_drop(attempt: &Value) -> bool {
    let steps = || attempt["path"].as_array().into_iter().flatten();
    steps().any(|step| step["icmp"] == "host-unreachable" && step["place"] == "OUTPUT")
        && steps().all(|step| step["verdict"] != "dropped")
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;

    #[test]
    fn only_a_skip_runs_again_and_only_once() {
        let runs = |error: fn() -> anyhow::Error| {
            let mut runs = 0;
            let result = repeat_if_skipped(|| {
                runs += 1;
                Err(error().context("with --no-hooks"))
            });
            assert!(result.is_err());
            runs
        };
        assert_eq!(runs(|| anyhow!("wrong cause")), 1);
        assert_eq!(runs(|| anyhow!("wrong cause").context(Skipped)), 2);
    }
}
