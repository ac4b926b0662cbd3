//! What a prediction leaves out, so that nobody takes it for more than it is.

use model::{
    facts::rules::{Backend, TableId},
    text,
};
use rules::save::{Dump, Extent};

use super::{Outside, Syn, ruleset::Ruleset};

impl Outside {
    pub fn limits(&self, syn: Syn) -> Vec<String> {
        match (self.rules(syn.family), &self.node) {
            (Ok(rules), Some(node)) => live(rules, !node.virtual_services.is_empty()),
            (Ok(rules), None) => rules.dumps().iter().flat_map(|dump| saved(dump, rules, syn)).collect(),
            (Err(_), _) => Vec::new(),
        }
    }
}

fn live(rules: &Ruleset, has_ipvs: bool) -> Vec<String> {
    let is_native = rules.proxies.iter().any(|proxy| proxy.backend == Backend::Nftables);
    let native = "kube-proxy is in nftables mode. Its maps were read, but native rules are not evaluated: \
                  kptrace watch --trace-rules is needed to see them decide.";
    let scope = "This follows the SYN through this node alone, and not its tunnel packet, the pod or the reply.";
    let ipvs = "After IPVS the reply is followed too, but only through FORWARD.";
    is_native.then_some(native).into_iter().chain([scope]).chain(has_ipvs.then_some(ipvs)).map(Into::into).collect()
}

fn saved(dump: &Dump, rules: &Ruleset, syn: Syn) -> Vec<String> {
    let tables = || dump.tables.iter().filter(|table| table.may_be(syn.family));
    let lacking: Vec<_> =
        TableId::IPTABLES_NAMES.into_iter().filter(|name| dump.table(name, syn.family).is_none()).collect();
    let partial: Vec<_> =
        tables().filter(|it| matches!(it.extent, Extent::CutOff | Extent::Excerpt)).map(|it| &it.name).collect();
    let backend = tables().find_map(|table| table.backend);
    let limits = [
        (!lacking.is_empty()).then(|| {
            format!("The dump has no table for: {}. The path above is as if those were empty.", text::list(lacking))
        }),
        (!partial.is_empty()).then(|| format!("It shows only a part of: {}.", text::list(partial))),
        dump.omits_legacy_tables.then(|| {
            "Its warning says that the node has legacy tables too, which a packet must also pass: explain the \
             output of iptables-legacy-save as well."
                .into()
        }),
        rules.proxies.is_empty().then(|| {
            "It has no Service rules of kube-proxy's. If those are native nftables rules, kptrace watch is needed."
                .into()
        }),
        // Some versions of iptables-nft write the same header as iptables-legacy.
        (backend != Some(Backend::IptablesNft)).then(|| {
            let taken = backend.unwrap_or(Backend::IptablesNft);
            format!("It does not say for sure which backend it is from, and is taken for {taken}.")
        }),
        syn.to.is_none().then(|| "Without --to, a suggested rule is for this port on any address.".into()),
        Some(
            "A dump has no addresses, routes, sysctls or native nftables rules. Forwarding is taken to be on, \
             and each endpoint not to be the node itself."
                .into(),
        ),
    ];
    limits.into_iter().flatten().collect()
}
