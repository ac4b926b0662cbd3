//! Answers a diagnosis's questions at once, from the rules that were evaluated and else from the caller.

use std::cell::RefCell;

use model::{
    facts::{Answer, Fact, Facts, Gaps, Query, Store, Topic, ipvs::Balancing, rules::Backend},
    net::{Family, Namespace},
};
use rules::{
    Chain,
    evaluate::evaluate,
    owner::kube_proxy::{self, Proxy},
};

use super::{LookUp, Outside};

pub struct Answers {
    store: RefCell<Store>,
    look_up: RefCell<LookUp>,
}

impl Answers {
    pub fn new(node: Namespace, look_up: LookUp) -> Self {
        Self { store: Store::new(node).into(), look_up: look_up.into() }
    }
}

/// Runs `work` until it has every fact that it asks for.
pub fn with_facts<T>(outside: &Outside, work: impl Fn(Facts) -> T) -> T {
    let (store, now) = (&outside.answers.store, outside.start.clock.moment);
    loop {
        let gaps = Gaps::default();
        let result = work(Facts::new(&store.borrow(), &gaps, now).of(outside.protocol));
        let needs = gaps.into_needs();
        if needs.is_empty() {
            return result;
        }
        for need in needs {
            let answer = answer(outside, &need.query);
            store.borrow_mut().insert(Fact { query: need.query, read_at: need.not_before.max(now), answer });
        }
    }
}

fn answer(outside: &Outside, query: &Query) -> Option<Answer> {
    let (node, rules) = (outside.node.as_ref(), |family| outside.rules(family).as_ref().ok());
    Some(match &query.topic {
        Topic::Links(()) => Answer::Links(node?.links.clone().into()),
        Topic::Listeners(()) => Answer::Listeners(node?.listeners.clone().into()),
        Topic::Balancing(address) => {
            Answer::Balancing(Balancing::of(outside.protocol, *address, &node?.virtual_services, &node?.links).into())
        }
        Topic::Proxy(address) => Answer::Proxy(kube_proxy::serving(&rules(address.family())?.proxies, *address).into()),
        Topic::ProxyPorts(address) => {
            let proxies = Proxy::all(&rules(address.family())?.all, address.family());
            Answer::ProxyPorts(proxies.flat_map(|proxy| proxy.ports_near(*address)).collect::<Vec<_>>().into())
        }
        Topic::PodNetwork(family) => {
            Answer::PodNetwork(Proxy::all(&rules(*family)?.all, *family).find_map(Proxy::pod_network).into())
        }
        // This is asked only of a translation without a known rule, which here is always IPVS's.
        Topic::ProxyTargets(_) => Answer::ProxyTargets(true.into()),
        Topic::Chain(id) => {
            let any = || Family::BOTH.into_iter().find_map(rules);
            let chain = id.table.family.ip_family().map_or_else(any, rules)?.all.chain(id);
            Answer::Chain(chain.filter(|chain| chain.is_whole).map(Chain::summary).into())
        }
        Topic::Evaluation(query) => Answer::Evaluation(evaluate(&rules(query.family)?.all, query).into()),
        Topic::Iptables((backend, family)) if *backend != Backend::Nftables => {
            Answer::Iptables(rules(*family)?.program(*backend, *family).to_owned().into())
        }
        // The rules may have changed since they were evaluated.
        topic if topic.is_about_rules() => return None,
        _ => return outside.answers.look_up.borrow_mut()(query),
    })
}
