//! What a prediction leaves out, so that nobody takes it for more than it is.

use model::{
    facts::rules::{Backend, TableId},
    net::{Address, Hook},
    text,
};
use rules::{Extent, Table, owner::kube_proxy::Proxy};

use super::{Outside, Syn, node::unspecified, ruleset::NodeRules};

impl Outside {
    pub fn limits(&self, syn: Syn) -> Vec<String> {
        let Ok(rules) = self.rules(syn.family) else { return Vec::new() };
        let has_ipvs = self.node.as_ref().map(|node| !node.virtual_services.is_empty());
        let others = has_ipvs.map_or_else(|| saved(rules, syn), live);
        no_service(rules, syn).filter(|_| has_ipvs != Some(true)).into_iter().chain(others).collect()
    }
}

fn no_service(rules: &NodeRules, syn: Syn) -> Option<String> {
    let address = Address { ip: syn.to.unwrap_or(unspecified(syn.family)), port: syn.port };
    rules.proxies.first()?;
    let mut entries = rules.proxies.iter().flat_map(|proxy| &proxy.entries);
    let is_served = entries.any(|entry| entry.port == syn.port && entry.ip.is_none_or(|ip| ip == address.ip));
    let is_told = is_served || Proxy::all(&rules.all, syn.family).any(|proxy| !proxy.ports_near(address).is_empty());
    let place = syn.to.map_or("as its NodePort".into(), |to| format!("at {to}"));
    (!is_told).then(|| format!("In kube-proxy's rules, no Service has port {} {place}.", syn.port))
}

fn live(has_ipvs: bool) -> Vec<String> {
    let scope = "This follows the packet through this node alone, and not its tunnel packet, the pod or the reply.";
    let ipvs = "After IPVS the reply is followed too, but only through FORWARD.";
    [scope].into_iter().chain(has_ipvs.then_some(ipvs)).map(Into::into).collect()
}

fn saved(rules: &NodeRules, syn: Syn) -> Vec<String> {
    let (dump, family) = (&rules.all, syn.family);
    let (of_nft, of_iptables): (Vec<&Table>, Vec<_>) =
        dump.tables_for(family).partition(|it| it.backend == Some(Backend::Nftables));
    let is_lacking = |name: &&str| of_nft.is_empty() && dump.named(name, family).next().is_none();
    let lacking: Vec<_> = TableId::IPTABLES_NAMES.into_iter().filter(is_lacking).collect();
    let partial =
        of_iptables.iter().filter(|it| matches!(it.extent, Extent::CutOff | Extent::Excerpt)).map(|it| &it.name);
    let partial: Vec<_> = partial.collect();
    let by_nft: Vec<_> = of_nft.iter().filter(|table| table.is_translated).map(|table| &table.name).collect();
    let unsure =
        of_iptables.iter().find(|table| table.backend != Some(Backend::IptablesNft) && table.extent != Extent::Lost);
    let limits = [
        (!lacking.is_empty()).then(|| {
            format!("The dump has no table for: {}. The path above is as if those were empty.", text::list(lacking))
        }),
        (!partial.is_empty()).then(|| format!("It shows only a part of: {}.", text::list(partial))),
        (!by_nft.is_empty()).then(|| {
            format!(
                "nft cannot print every match of iptables' tables ({}). Add the output of iptables-save.",
                text::list(by_nft)
            )
        }),
        dump.omits_legacy_tables.then(|| {
            "Its warning says that the node has legacy tables too, which a packet must also pass. Add the output of \
             iptables-legacy-save with another --rules."
                .into()
        }),
        rules.proxies.is_empty().then(|| {
            let other = if of_nft.is_empty() { "nft list ruleset" } else { "iptables-legacy-save" };
            format!("It has no Service rules of kube-proxy's. The output of {other} may have them.")
        }),
        // Some versions of iptables-nft write the same header as iptables-legacy.
        unsure.map(|table| {
            let taken = table.id(family, Hook::Input.name()).backend;
            format!("It does not say for sure which backend it is from, and is taken for {taken}.")
        }),
        (syn.to.is_none() && of_nft.is_empty())
            .then(|| "Without --to, a suggested rule is for this port on any address.".into()),
        Some(format!(
            "A dump has no addresses, routes{}. Forwarding is taken to be on, and each endpoint not to be the node itself.",
            if of_nft.is_empty() { ", sysctls or native nftables rules" } else { " or sysctls" }
        )),
    ];
    limits.into_iter().flatten().collect()
}
