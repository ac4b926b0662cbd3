//! Words and fixes for a packet that KUBE-FORWARD exists to accept, and did not.

use model::{
    facts::{
        evaluation::{NearMiss, Quote},
        rules::ChainId,
    },
    report::{Cause, Fix},
};

use super::allow::insert_iptables;

/// Adds the near miss to a cause whose fix so far accepts this one kind of traffic. `program` is the
/// node's `iptables`, and `is_policy` says whether FORWARD's policy stopped the packet, or a rule did.
pub fn add(mut cause: Cause, miss: &NearMiss<Quote>, forward: &ChainId, is_policy: bool, program: &str) -> Cause {
    let (why, advice) = match miss {
        NearMiss::NotReached { jump: None } => {
            if is_policy {
                cause.fix = restore_jump(forward, program);
            }
            ("The jump to KUBE-FORWARD, which would accept it, is missing.".into(), None)
        }
        NearMiss::NotReached { jump: Some(jump) } => {
            cause.evidence.extend(jump.text.as_ref().map(|text| format!("That jump is: {text}")));
            (format!("KUBE-FORWARD would accept it, but it does not take the jump there, which is {jump}."), None)
        }
        NearMiss::ComesAfter { jump } => (
            format!("KUBE-FORWARD would accept it, but the jump there comes later, as {jump}."),
            Some("If that rule is not meant for Services, move it behind the jump to KUBE-FORWARD."),
        ),
        // A rule that stops the packet might do so whatever KUBE-FORWARD held.
        _ if !is_policy => return cause,
        NearMiss::MarkNeverSet { accept, mark } => {
            cause.evidence.push(format!(
                "The mark is asked for by {accept}. kube-proxy sets it only on what this node masquerades: \
                     not under traffic policy Local, and not on a SYN that another node has translated."
            ));
            (format!("KUBE-FORWARD would accept it only with the mark {mark}, which it was not given."), None)
        }
        NearMiss::MarkMissing { accept, mark } => {
            cause.evidence.push(format!(
                "The mark is asked for by {accept}. Either kube-proxy does not masquerade this SYN, or another \
                     rule overwrites its mark: this kernel does not show which."
            ));
            // An accept alone is no fix if the SYN needs its mark to be masqueraded.
            cause.fix = Fix::new(
                "Look for a rule that sets the mark without a mask. If there is none, allow this traffic in FORWARD.",
            );
            (format!("KUBE-FORWARD would accept it only with the mark {mark}, which it does not have."), None)
        }
        NearMiss::MarkOverwritten { mark, by } => {
            let text = by.as_ref().and_then(|rule| rule.text.as_ref());
            cause.evidence.extend(text.map(|text| format!("The mark is lost at: {text}")));
            // An accept alone would leave the SYN unmasqueraded, and its reply would take another way.
            for command in cause.fix.command.iter_mut().chain(&mut cause.fix.undo) {
                if let Some(matching) = command.strip_suffix("-j ACCEPT") {
                    *command = format!("{command} && {matching}--syn -j MARK --or-mark {mark}");
                }
            }
            let culprit = by.as_ref().map_or("something else".into(), ToString::to_string);
            (
                format!("KUBE-FORWARD would accept it with the mark {mark}, but {culprit} overwrites that mark."),
                Some("Give the rule that sets the other mark a mask, so that it leaves kube-proxy's bit alone."),
            )
        }
        NearMiss::Empty => (
            "KUBE-FORWARD, where kube-proxy accepts such packets, is empty.".into(),
            Some("Restart kube-proxy on this node, which refills KUBE-FORWARD, and find what flushed it."),
        ),
    };
    cause.summary = format!("{} {why}", cause.summary);
    if let Some(advice) = advice {
        cause.fix.summary = format!("{advice} Until then, this accepts only such traffic as this attempt's.");
    }
    cause
}

fn restore_jump(forward: &ChainId, program: &str) -> Fix {
    let fix = Fix::new("Restore the jump, or restart kube-proxy on this node, and find what flushed FORWARD.");
    insert_iptables(fix, program, forward, "-m comment --comment 'kubernetes forwarding rules' -j KUBE-FORWARD")
        .lasting("kube-proxy writes this jump itself when it starts, so it survives a reboot, but not the next flush.")
}
