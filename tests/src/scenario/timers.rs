//! What a recording would hold had the kernel skipped the tracepoints in its timers.
//!
//! Some kernels run no tracepoint's program in certain tasks. A timer that interrupts such a task
//! then sends a SYN again, or gives up on ARP, and only netfilter's programs see it.

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};

/// No timer of a handshake's runs this soon after its first SYN.
const BEFORE_TIMERS: i64 = 500_000_000;

/// The recording must be of one attempt.
pub fn without_tracepoints(recording: &str) -> Result<String> {
    // A line has only what differs from the one before it.
    let (mut seen, mut started, mut now, mut written) = (Map::new(), None, 0, 0);
    let mut rest = String::new();
    for line in recording.lines() {
        let Value::Object(changes) = serde_json::from_str::<Value>(line)?["seen"].take() else {
            rest.extend([line, "\n"]);
            continue;
        };
        now += changes["ns"].as_i64().context("a line has no time")?;
        seen.extend(changes);
        let is_in_hook = ["entered", "passed"].iter().any(|place| seen["place"].get(place).is_some());
        if now - *started.get_or_insert(now) < BEFORE_TIMERS || is_in_hook {
            seen.insert("ns".into(), (now - std::mem::replace(&mut written, now)).into());
            rest += &format!("{}\n", json!({"seen": seen}));
        }
    }
    Ok(rest)
}
