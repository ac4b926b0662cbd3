//! The lab with real kubelets, containerd, controllers and a scheduler, for what runs as a pod.

mod cgroup;
mod node;

use std::{collections::BTreeMap, env, fs, path::Path, process::Command};

use anyhow::{Context, Result, ensure};
pub use node::WANTED_SYSCTLS;
use serde_json::{Value, json};

use self::{cgroup::Cgroup, node::Kubelet};
use super::{
    ControlPlane, Mode,
    proxy::{KubeProxy, Settings},
};
use crate::{
    cache,
    client::{Dial, Sees},
    host::{self, FILES, Host, Process},
    network::{
        Network,
        plan::{CONTROL_PLANE, DASHBOARD, NODE_PORT, Node, POD_PORT},
    },
    wait, watch,
};

pub const IMAGE: &str = concat!("localhost/kptrace:", env!("CARGO_PKG_VERSION"));
/// What `cargo xtask` is asked for, and the archive that each node imports.
const IMAGES: [(&str, &str); 2] = [("image", "kptrace.image"), ("stock-image", "stock.image")];
pub const WORKSPACE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

/// The fields are dropped in order: a host ends after its processes, and a cgroup after its host.
pub struct KubeletLab {
    pub proxies: BTreeMap<Node, KubeProxy>,
    kubelets: BTreeMap<Node, Kubelet>,
    controllers: Vec<Process>,
    control_plane: ControlPlane,
    pub network: Network,
    _cgroups: Vec<Cgroup>,
}

impl KubeletLab {
    /// Returns once the dashboard answers on every node. Each has kptrace's image and a stock one, and no DaemonSet.
    /// On `client`, `kubectl` and `$KUBECONFIG` are the administrator's.
    pub fn start(mode: Mode) -> Result<Self> {
        ensure!(cache::container_runtime()?.exists(), "containerd is not unpacked: `cargo xtask lab` does that");
        let cgroups = Node::ALL.iter().map(|node| Cgroup::create(&node.to_string())).collect::<Result<Vec<_>>>()?;
        let network = Network::new(mode)?;
        let images = IMAGES.map(|(task, file)| (task, network.client.file(file)));
        let (built, control_plane) = std::thread::scope(|scope| {
            let building = scope.spawn(|| images.iter().try_for_each(|(task, archive)| build_image(task, archive)));
            let control_plane = ControlPlane::for_kubelets();
            (building.join(), control_plane)
        });
        built.unwrap_or_else(|why| std::panic::resume_unwind(why))?;
        let control_plane = control_plane?;
        network.plug(&control_plane.host, CONTROL_PLANE)?;
        control_plane.admit(&network.client)?;
        let controllers = start_controllers(&control_plane.host)?;
        let (proxies, kubelets) = Default::default();
        let mut lab = Self { proxies, kubelets, controllers, control_plane, network, _cgroups: cgroups };
        for (node, cgroup) in Node::ALL.into_iter().zip(&lab._cgroups) {
            let host = lab.network.node(node);
            lab.control_plane.admit(host)?;
            IMAGES.iter().try_for_each(|(_, file)| fs::copy(lab.client().file(file), host.file(file)).map(drop))?;
            lab.kubelets.insert(node, Kubelet::start(host, node, cgroup)?);
        }
        images.iter().try_for_each(|(_, archive)| fs::remove_file(archive))?;
        lab.wait_for("the nodes", "get nodes --no-headers", |nodes| {
            nodes.matches(" Ready ").count() == Node::ALL.len()
        })?;
        for node in Node::ALL {
            lab.proxies.insert(node, KubeProxy::start(lab.node(node), mode, &Settings::default())?);
        }
        lab.add_dashboard()?;
        Ok(lab)
    }

    pub fn node(&self, node: Node) -> &Host {
        self.network.node(node)
    }

    pub fn client(&self) -> &Host {
        &self.network.client
    }

    /// As the administrator.
    pub fn kubectl(&self, arguments: &str) -> Result<String> {
        self.client().sh(&format!("kubectl {arguments}"))
    }

    /// Waits until what `kubectl` prints passes `check`.
    pub fn wait_for(&mut self, what: &str, arguments: &str, check: impl Fn(&str) -> bool) -> Result<()> {
        let waited = wait::within(wait::PATIENCE * 4, what, || {
            self.controllers.iter_mut().try_for_each(Process::ensure_running)?;
            self.kubelets.values_mut().try_for_each(Kubelet::ensure_running)?;
            Ok(self.kubectl(arguments).is_ok_and(|printed| check(&printed)).then_some(()))
        });
        waited.with_context(|| {
            let events = self.kubectl("get events,pods --all-namespaces").unwrap_or_default();
            events + &self.kubelets.values().map(Kubelet::log).collect::<String>()
        })
    }

    pub fn kill_kubelet(&mut self, node: Node) -> Result<()> {
        self.kubelets.remove(&node).context("it has been killed already")?.kill()
    }

    fn add_dashboard(&mut self) -> Result<()> {
        let mut spec = server_pod_spec(DASHBOARD, &[])?;
        spec["nodeName"] = Node::Master2.to_string().into();
        let metadata = json!({"name": DASHBOARD, "labels": {"app": DASHBOARD}});
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec});
        let ports = json!([{"port": 443, "targetPort": POD_PORT, "nodePort": NODE_PORT}]);
        let service = json!({
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": {"name": "kubernetes-dashboard"},
            "spec": {"type": "NodePort", "selector": {"app": DASHBOARD}, "ports": ports},
        });
        fs::write(self.client().file("dashboard.json"), format!("{pod}\n{service}"))?;
        // Until the controllers have made the namespace's service account, a pod is refused.
        self.wait_for("the dashboard's pod", "-n kube-system apply -f ~/dashboard.json", |_| true)?;
        self.wait_for("the dashboard to run", "-n kube-system get pods", |pods| pods.contains("1/1"))?;
        Node::ALL
            .iter()
            .try_for_each(|node| Dial::to(node.node_port()).wait_for(self.client(), &Sees::greeting(DASHBOARD)))
    }
}

/// The pod runs the lab's own server with these `flags`, and with the machine's libraries.
pub fn server_pod_spec(greeting: &str, flags: &[&str]) -> Result<Value> {
    let mounts = [("server", host::lab_binary()?, "/lab"), ("libraries", "/usr/lib".into(), "/libraries")];
    Ok(json!({
        "volumes": mounts.each_ref().map(|(name, path, _)| json!({"name": name, "hostPath": {"path": path}})),
        "containers": [{
            "name": "server",
            "image": IMAGE,
            "command": ["/lab", "serve", greeting, format!("0.0.0.0:{POD_PORT}")],
            "args": flags,
            "env": [{"name": "LD_LIBRARY_PATH", "value": format!("/libraries/{}-linux-gnu", env::consts::ARCH)}],
            "securityContext": {"runAsUser": 65534},
            "volumeMounts": mounts.each_ref().map(|(name, _, path)| json!({"name": name, "mountPath": path, "readOnly": true})),
        }],
    }))
}

/// As a user would, from the binary under test.
fn build_image(task: &str, archive: &Path) -> Result<()> {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.args(["xtask", task, "--output"]).arg(archive).env("KPTRACE", watch::binary()?).current_dir(WORKSPACE);
    let output = cargo.output().context("cannot run cargo")?;
    ensure!(output.status.success(), "`cargo xtask {task}` failed:\n{}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

fn start_controllers(host: &Host) -> Result<Vec<Process>> {
    let shared = [&format!("--kubeconfig={FILES}/kubeconfig"), "--leader-elect=false", "--secure-port=0"];
    let controllers = "daemonset,deployment,replicaset,endpointslice,serviceaccount,serviceaccount-token,root-ca-cert-publisher,nodelifecycle,job,ttl-after-finished,garbagecollector";
    let mut manager = host::command("kube-controller-manager")?;
    manager.args(shared).args([
        format!("--controllers={controllers}"),
        format!("--service-account-private-key-file={FILES}/accounts.key"),
        format!("--root-ca-file={FILES}/apiserver.crt"),
    ]);
    Ok(vec![host.spawn(&mut manager)?, host.spawn(host::command("kube-scheduler")?.args(shared))?])
}
