use model::net::Family;

use super::*;

pub fn find(case: &Case) -> Option<Cause> {
    let target = case.transmission.dnat.filter(|_| case.is_answered())?;
    let reply = &case.transmission.reply;
    // Without hooks, a local client's reply is last seen before it is translated back.
    let last = reply.on_node().next_back().filter(|_| case.start.setup.hooks || !case.transmission.is_client_local)?;
    if last.tuple.source != target {
        return None;
    }
    let bridge = reply
        .inputs()
        .next()
        .and_then(|input| case.link(case.link(input.index)?.master?))
        .filter(|link| link.is_kind("bridge"));
    let setting =
        format!("net/bridge/bridge-nf-call-{}", if case.family() == Family::Ipv4 { "iptables" } else { "ip6tables" });
    let value = case.facts.sysctl(setting.clone());
    let summary = format!(
        "The SYN-ACK reaches the client from {target}, not from {}, so the client does not recognise it.",
        case.destination()
    );
    let cause = Cause::new(CauseCode::ReplyNotTranslated, summary).on_reply();
    Some(match bridge.filter(|bridge| !bridge.calls_iptables && value != Some(&1)) {
        Some(bridge) => {
            let mut fix = Fix::new("Send bridged packets through netfilter.").sysctl(&setting, 1, 0);
            if value.is_none() {
                fix.command = fix.command.map(|command| format!("modprobe br_netfilter && {command}"));
            }
            let state = if value.is_none() {
                "br_netfilter is not loaded".into()
            } else {
                format!("{} is 0", setting.replace('/', "."))
            };
            cause
                .because(format!(
                    "Client and pod share the bridge {}, and {state}, so the reply never met conntrack.",
                    bridge.name
                ))
                .fix(fix)
        }
        None => cause.because("The reply passed this node, and conntrack did not undo the DNAT.").fix(Fix::new(
            "Make the reply pass conntrack on this node: look for a notrack rule or a conntrack zone that matches it.",
        )),
    })
}
