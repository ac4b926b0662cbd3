//! Finds the API server and credentials: as kubectl does, then in a node's usual files.

use std::{env, path::PathBuf, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use http::Uri;
use kube::{
    Config,
    config::{KubeConfigOptions, Kubeconfig, KubeconfigError},
};
use model::text;
use smol_str::SmolStr;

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

    /// With the kubeconfig's `proxy-url`. Reads files only, and does not connect.
    pub(crate) async fn find(&self) -> Result<(Config, Option<String>)> {
        let (mut config, proxy) = match self.kubeconfig()? {
            Some(kubeconfig) => self.choose(kubeconfig).await.context("cannot use the kubeconfig")?,
            None => (Config::incluster().context("cannot use the pod's service account")?, None),
        };
        config.connect_timeout = Some(Duration::from_secs(5));
        Ok((config, proxy))
    }

    /// The context's namespace, which completes a bare name.
    pub async fn namespace(&self) -> SmolStr {
        let namespace = self.find().await.map(|(config, _)| config.default_namespace).ok();
        namespace.as_deref().filter(|name| !name.is_empty()).unwrap_or("default").into()
    }

    async fn choose(&self, mut kubeconfig: Kubeconfig) -> Result<(Config, Option<String>)> {
        let names = || kubeconfig.contexts.iter().map(|context| context.name.as_str());
        let name = self.context.as_ref().or(kubeconfig.current_context.as_ref()).cloned().with_context(|| {
            format!("it has no current context. Choose one with --context; it has {}", text::list(names()))
        })?;
        let context = kubeconfig.contexts.iter().find(|it| it.name == name).and_then(|it| it.context.as_ref());
        let context = context.with_context(|| format!("it has no context {name}, only {}", text::list(names())))?;
        let cluster = kubeconfig.clusters.iter_mut().find(|it| it.name == context.cluster);
        let cluster = cluster.and_then(|it| it.cluster.as_mut());
        let cluster = cluster.with_context(|| format!("it lacks the cluster {} of context {name}", context.cluster))?;
        let url = cluster.server.as_ref().and_then(|server| server.parse::<Uri>().ok());
        ensure!(
            url.is_some_and(|url| matches!(url.scheme_str(), Some("http" | "https"))),
            "the server of its cluster {} is no URL that starts with https:// or http://",
            context.cluster
        );
        let proxy = cluster.proxy_url.take().filter(|url| !url.is_empty());
        let options = KubeConfigOptions { context: Some(name), ..Default::default() };
        Ok((Config::from_custom_kubeconfig(kubeconfig, &options).await.map_err(in_one_line)?, proxy))
    }

    /// `None` in a pod that has none.
    fn kubeconfig(&self) -> Result<Option<Kubeconfig>> {
        let read = |path: &PathBuf| {
            let read = Kubeconfig::read_from(path).map_err(in_one_line);
            let read = read.with_context(|| format!("cannot use the kubeconfig {}", path.display()))?;
            // kubectl writes an empty one where there is none, and takes the next file's.
            let current_context = read.current_context.filter(|name| !name.is_empty());
            anyhow::Ok(Kubeconfig { current_context, kind: None, api_version: None, ..read })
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

/// The lines after the first quote the file, with its secrets.
fn in_one_line(error: KubeconfigError) -> anyhow::Error {
    match error {
        KubeconfigError::ReadConfig(error, _) => error.into(),
        error => anyhow!("{}", error.to_string().lines().next().unwrap_or_default()),
    }
}
