//! True things that mislead people, or will bite later.

mod misleading;
mod warnings;

use model::report::{Cause, Note, NoteCode};

use super::case::Case;

pub fn find(case: &Case, cause: Option<&Cause>) -> Vec<Note> {
    let notes = [
        (NoteCode::EventsLost, warnings::events_lost(case)),
        (NoteCode::TracepointSkipped, warnings::tracepoint_skipped(case, cause)),
        (NoteCode::WrongCluster, warnings::wrong_cluster(case)),
        (NoteCode::EbpfProxy, warnings::ebpf_proxy(case, cause)),
        (NoteCode::ListenerBypassed, misleading::listener_bypassed(case)),
        (NoteCode::InputRuleIrrelevant, misleading::input_rule_irrelevant(case)),
        (NoteCode::OtherPortsForwarded, cause.and_then(|cause| misleading::other_ports_forwarded(case, cause))),
        (NoteCode::LocalClient, misleading::local_client(case)),
        (NoteCode::TwoRuleSets, warnings::two_rule_sets(case)),
        (NoteCode::MssExceedsMtu, warnings::mss_exceeds_mtu(case)),
        (NoteCode::EarlierSynFailed, warnings::earlier_syn_failed(case)),
    ];
    notes.into_iter().filter_map(|(code, summary)| Some(Note { code, summary: summary? })).collect()
}
