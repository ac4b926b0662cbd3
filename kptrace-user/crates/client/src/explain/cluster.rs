//! Answers a prediction's questions about Services.

use std::time::{Duration, Instant};

use engine::predict::Outside;
use kubernetes::{Knowledge, Snapshot};
use model::{
    facts::{Answer, Query},
    net::Protocol,
};
use rules::Ruleset;
use tokio::runtime::Handle;

/// For all the pods that are asked about. They only add detail to a cause.
const POD_PATIENCE: Duration = Duration::from_secs(2);

/// What Kubernetes intends, for a thread that may block.
pub struct Cluster {
    knowledge: Knowledge,
    client: Option<kubernetes::Client>,
    runtime: Handle,
    patience: Duration,
}

impl Cluster {
    /// To be called inside the runtime.
    pub fn new(snapshot: &Snapshot) -> Self {
        Self {
            knowledge: snapshot.knowledge(),
            client: snapshot.client.clone(),
            runtime: Handle::current(),
            patience: POD_PATIENCE,
        }
    }

    pub fn answer(&mut self, Query { protocol, topic, .. }: &Query) -> Option<Answer> {
        self.knowledge.answer(*protocol, topic).or_else(|| {
            let (client, started) = (self.client.clone().filter(|_| !self.patience.is_zero())?, Instant::now());
            let answer = self.runtime.block_on(self.knowledge.ask_server(client, topic.clone()));
            self.patience = self.patience.saturating_sub(started.elapsed());
            answer
        })
    }
}

pub fn saved(protocol: Protocol, dump: Ruleset, mut cluster: Cluster) -> Outside {
    Outside::saved(protocol, dump, host::clock(), Box::new(move |query| cluster.answer(query)))
}
