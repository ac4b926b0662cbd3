//! Finds the API server and credentials: as kubectl does, then in a node's usual files.

use std::{env, path::PathBuf, time::Duration};

use anyhow::{Context, Result, bail};
use kube::{
    Config,
    config::{KubeConfigOptions, Kubeconfig},
};

/// Those of kubeadm, k3s, RKE2 and MicroK8s, the most able first.
const NODE_FILES: [&str; 8] = [
    "/etc/kubernetes/admin.conf",
    "/etc/rancher/k3s/k3s.yaml",
    "/etc/rancher/rke2/rke2.yaml",
    "/var/snap/microk8s/current/credentials/client.config",
    "/var/lib/rancher/k3s/agent/kubeproxy.kubeconfig",
    "/var/lib/rancher/rke2/agent/kubeproxy.kubeconfig",
    "/etc/kubernetes/kubelet.conf",
    "/var/lib/kubelet/kubeconfig",
];

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Kubernetes")]
pub struct Credentials {
    /// The kubeconfig to use [default: $KUBECONFIG, ~/.kube/config, in-cluster, the node's own]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context to use
    #[arg(long, value_name = "NAME")]
    pub context: Option<String>,
}

impl Credentials {
    /// Whether the user named them, so that failing to read them is an error and not a warning.
    pub fn are_explicit(&self) -> bool {
        self.kubeconfig.is_some() || self.context.is_some()
    }

    /// Reads files only. It does not connect.
    pub async fn find(&self) -> Result<Config> {
        let mut config = match self.kubeconfig()? {
            Some(kubeconfig) => {
                let options = KubeConfigOptions { context: self.context.clone(), ..Default::default() };
                Config::from_custom_kubeconfig(kubeconfig, &options).await.context("cannot use the kubeconfig")?
            }
            None => Config::incluster().context("cannot use the pod's service account")?,
        };
        config.connect_timeout = Some(Duration::from_secs(5));
        Ok(config)
    }

    /// `None` in a pod that has none.
    fn kubeconfig(&self) -> Result<Option<Kubeconfig>> {
        let read = |path: &PathBuf| {
            Kubeconfig::read_from(path).with_context(|| format!("cannot use the kubeconfig {}", path.display()))
        };
        if let Some(path) = &self.kubeconfig {
            return read(path).map(Some);
        }
        let listed = env::var_os("KUBECONFIG").filter(|list| !list.is_empty());
        let own: Vec<PathBuf> = match &listed {
            Some(list) => env::split_paths(list).collect(),
            None => env::home_dir().map(|home| home.join(".kube/config")).into_iter().collect(),
        };
        let mut merged = None;
        for path in own.iter().filter(|path| path.exists()) {
            merged = Some(merged.unwrap_or_else(Kubeconfig::default).merge(read(path)?)?);
        }
        if merged.is_some() || env::var_os("KUBERNETES_SERVICE_HOST").is_some() && self.context.is_none() {
            return Ok(merged);
        }
        match NODE_FILES.iter().map(PathBuf::from).find(|path| path.exists()) {
            Some(path) => read(&path).map(Some),
            None => bail!("no kubeconfig was found"),
        }
    }
}
