//! A Service's endpoints: those that kube-proxy would use, and those that have lately left.

use std::{
    collections::{BTreeMap, HashSet, VecDeque},
    time::Duration,
};

use model::{facts::cluster::Endpoint, net::Family, time::Moment};
use smol_str::SmolStr;

use crate::Port;

/// Longer than kube-proxy may take for a sync before it calls itself unhealthy.
const FORMER_FOR: Duration = Duration::from_secs(120);
const MAX_FORMER: usize = 256;

/// The endpoints of one EndpointSlice, once for each of its ports.
pub type Slice = Vec<Listed>;

#[derive(Clone, Debug, PartialEq)]
pub struct Listed {
    pub port_name: Option<SmolStr>,
    pub protocol: SmolStr,
    pub is_ready: bool,
    /// Here `is_usable` is true for any that is terminating and still serving.
    pub endpoint: Endpoint,
}

#[derive(Clone, Default)]
pub struct Endpoints {
    slices: BTreeMap<SmolStr, Slice>,
    /// Each as it was until that moment, oldest first.
    former: VecDeque<(Moment, Listed)>,
}

impl Listed {
    fn is_for(&self, port: &Port) -> bool {
        self.port_name == port.name && self.protocol == port.protocol
    }
}

impl Endpoints {
    /// Sets a slice, or with `None` removes it. Returns whether that was a change.
    pub fn set(&mut self, name: SmolStr, slice: Option<Slice>, now: Option<Moment>) -> bool {
        let before = match slice {
            Some(slice) => self.slices.insert(name.clone(), slice),
            None => self.slices.remove(&name),
        };
        let after = self.slices.get(&name);
        let is_changed = before.as_ref() != after;
        if let Some(now) = now {
            let gone = before.into_iter().flatten().filter(|listed| after.is_none_or(|after| !after.contains(listed)));
            self.former.extend(gone.map(|listed| (now, listed)));
            let expired = self.former.partition_point(|(until, _)| now.since(*until) > FORMER_FOR);
            self.former.drain(..expired.max(self.former.len().saturating_sub(MAX_FORMER)));
        }
        is_changed
    }

    pub fn has_slices(&self) -> bool {
        !self.slices.is_empty()
    }

    /// In any state. One that is moving between two slices comes twice.
    pub fn listed<'a>(&'a self, port: &Port) -> impl Iterator<Item = &'a Listed> + Clone {
        self.slices.values().flatten().filter(|listed| listed.is_for(port))
    }

    /// Each once. kube-proxy uses a terminating endpoint only if its family has no ready one, or under a
    /// traffic policy of Local, if its node has none.
    pub fn as_kube_proxy_uses(&self, port: &Port, has_local_policy: bool) -> Vec<Endpoint> {
        let place = |it: &Endpoint| -> (Family, Option<SmolStr>) {
            (it.address.family(), it.node.clone().filter(|_| has_local_policy))
        };
        let (ready, others): (Vec<_>, Vec<_>) = self.listed(port).partition(|listed| listed.is_ready);
        let with_ready: HashSet<_> = ready.iter().map(|listed| place(&listed.endpoint)).collect();
        let mut seen = HashSet::new();
        let distinct = ready.into_iter().chain(others).filter(|listed| seen.insert(listed.endpoint.address));
        let judge = |Listed { is_ready, endpoint, .. }: &Listed| Endpoint {
            is_usable: *is_ready || endpoint.is_usable && !with_ready.contains(&place(endpoint)),
            ..endpoint.clone()
        };
        distinct.map(judge).collect()
    }

    pub fn former<'a>(&'a self, port: &Port, now: Moment) -> impl Iterator<Item = (Moment, &'a Endpoint)> {
        let recent = self.former.iter().filter(move |(until, it)| it.is_for(port) && now.since(*until) <= FORMER_FOR);
        recent.map(|(until, listed)| (*until, &listed.endpoint))
    }
}
