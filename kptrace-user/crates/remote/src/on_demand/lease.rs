//! The Job that owns the agents' pods, and runs nothing. The client keeps putting its deadline off. If the client is
//! killed or cut off, the deadline passes, Kubernetes deletes the Job, and the pods go with it.

use std::{collections::BTreeMap, time::Duration};

use k8s_openapi::{api::batch::v1::Job, apimachinery::pkg::apis::meta::v1::OwnerReference};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{DeleteParams, Patch, PatchParams, PostParams},
};
use serde_json::json;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, timeout},
};

const TERM: Duration = Duration::from_secs(75);
const RENEWAL: Duration = Duration::from_secs(15);
const INSTANCE: &str = "app.kubernetes.io/instance";

pub struct Lease {
    jobs: Api<Job>,
    job: Job,
    /// Dropping it ends the renewals.
    _renewing: JoinSet<()>,
}

impl Lease {
    pub async fn take(client: &Client, namespace: &str, image: &str) -> kube::Result<Self> {
        let job = json!({
            "metadata": {"generateName": "kptrace-", "labels": {"app.kubernetes.io/name": "kptrace"}},
            "spec": {
                "parallelism": 0,
                "activeDeadlineSeconds": TERM.as_secs(),
                "ttlSecondsAfterFinished": 0,
                "template": {"spec": {"restartPolicy": "Never", "containers": [{"name": "none", "image": image}]}},
            },
        });
        let (jobs, started) = (Api::<Job>::namespaced(client.clone(), namespace), Instant::now());
        let job = serde_json::from_value(job).map_err(kube::Error::SerdeError)?;
        let (job, mut renewing) = (jobs.create(&PostParams::default(), &job).await?, JoinSet::new());
        renewing.spawn(renew(jobs.clone(), job.name_any(), started));
        Ok(Self { jobs, job, _renewing: renewing })
    }

    /// The start of its pods' names.
    pub fn name(&self) -> String {
        self.job.name_any()
    }

    pub fn owner(&self) -> Option<OwnerReference> {
        self.job.owner_ref(&())
    }

    pub fn labels(&self) -> BTreeMap<String, String> {
        let mut labels = self.job.labels().clone();
        labels.retain(|key, _| key.starts_with("app.kubernetes.io/"));
        labels.insert(INSTANCE.into(), self.name());
        labels
    }

    pub fn selector(&self) -> String {
        format!("{INSTANCE}={}", self.name())
    }

    pub async fn give_up(&self) -> kube::Result<()> {
        self.jobs.delete(&self.name(), &DeleteParams::background()).await.map(drop)
    }
}

async fn renew(jobs: Api<Job>, name: String, started: Instant) {
    loop {
        sleep(RENEWAL).await;
        let later = Patch::Merge(json!({"spec": {"activeDeadlineSeconds": (started.elapsed() + TERM).as_secs()}}));
        if let Ok(Err(error)) = timeout(RENEWAL, jobs.patch(&name, &PatchParams::default(), &later)).await {
            log::info!("cannot put off the agents' deadline: {error}");
        }
    }
}
