//! What the text of every check shares, as a monitoring plugin's.

use model::{
    check::{State, Verdict},
    net::Protocol,
    report::Certainty,
    text,
};

pub const STATES: [State; 4] = [State::Ok, State::Warning, State::Critical, State::Unknown];

/// The whole text of a check that could not be made.
pub fn impossible(reason: &str) -> String {
    without_bars(&format!("NODEPORTS {} - {}\n", State::Unknown, text::printable(reason)))
}

pub fn noun(protocol: Protocol, has_cluster_ip: bool) -> String {
    format!("{} {}", protocol.name(), if has_cluster_ip { "port" } else { "NodePort" })
}

/// The limit, if there are ports of other protocols than the one that is checked.
pub fn other_protocols(checked: Protocol, count: usize, noun: &str) -> Option<String> {
    let other = if checked == Protocol::Tcp { Protocol::Udp } else { Protocol::Tcp };
    let ports = text::count(count, noun);
    (count > 0)
        .then(|| format!("{ports} of {} or SCTP went unchecked; --protocol {other} checks the former", other.name()))
}

/// A monitoring system takes what follows a bar, on any line, for performance data.
pub fn without_bars(text: &str) -> String {
    text.replace('|', "\\u{7c}")
}

pub fn with_code(verdict: &Verdict) -> String {
    let code = verdict.cause.as_ref().map(|cause| {
        format!(" [{}{}]", cause.code, if cause.certainty == Certainty::Inferred { ", inferred" } else { "" })
    });
    format!("{}{}", verdict.summary, code.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    #[test]
    fn outside_text_cannot_add_lines_or_performance_data() {
        assert_eq!(
            super::impossible("odd\x1b[2J | load=9\nNODEPORTS OK"),
            "NODEPORTS UNKNOWN - odd\\u{1b}[2J \\u{7c} load=9\\nNODEPORTS OK\n"
        );
    }
}
