//! etcd and kube-apiserver on a host of their own.
//!
//! They take seconds to start, where the rest of a lab takes a fraction of one. So a finished
//! lab's control plane is emptied and lent to the next lab of the same process.

use std::{fs, sync::Mutex};

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use serde_json::json;

use super::api::{self, Api};
use crate::{
    cache,
    host::{self, FILES, Host, Process},
    network::plan::{CONTROL_PLANE, SERVICE_CIDRS},
    wait,
};

const ELSEWHERE: &str = "the API server runs on another machine";

const WITHOUT_CONTROLLERS: &str = "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition";

static IDLE: Mutex<Vec<ControlPlane>> = Mutex::new(Vec::new());

pub struct ControlPlane {
    pub host: Host,
    pub api: Api,
    /// `None` if it runs on another machine.
    processes: Option<Processes>,
}

struct Processes {
    gateway: Process,
    server: Process,
    etcd: Process,
    /// What sets this API server apart.
    flag: &'static str,
}

/// The tokens are fixed, since nothing outside the lab's namespaces can reach the server.
#[derive(Clone, Copy)]
pub enum User {
    Admin,
    /// Authenticated, and allowed nothing.
    Nobody,
    /// In the group `tracers`, and allowed only what that is given.
    Tracer,
}

impl User {
    fn token(self) -> &'static str {
        match self {
            Self::Admin => "lab-admin",
            Self::Nobody => "lab-nobody",
            Self::Tracer => "lab-tracer",
        }
    }
}

impl ControlPlane {
    /// The API server's port, and that of the gateway through which the lab writes objects.
    pub const PORTS: [u16; 2] = [6443, api::PORT];

    /// Lends out a control plane of another machine's. `host` relays its ports and has its certificate.
    pub fn adopt(host: Host) {
        IDLE.lock().expect("no holder panics").push(Self { api: Api::new(host.clone()), host, processes: None });
    }

    /// An empty control plane that is plugged into no LAN.
    pub fn take() -> Result<Self> {
        let idle = IDLE.lock().expect("no holder panics").pop();
        idle.map_or_else(|| Self::start(WITHOUT_CONTROLLERS), Ok)
    }

    /// One that admits pods as a real cluster's does. It is not to be given back.
    pub fn for_kubelets() -> Result<Self> {
        Self::start("--kubelet-preferred-address-types=InternalIP")
    }

    /// Unplugs and empties the control plane, for the next [`ControlPlane::take`].
    pub fn give_back(self) -> Result<()> {
        self.host.ip("link delete eth0")?;
        self.api.delete_everything()?;
        IDLE.lock().expect("no holder panics").push(self);
        Ok(())
    }

    /// The text of a kubeconfig for the lab's API server.
    pub fn kubeconfig(user: User) -> String {
        Self::kubeconfig_for(&format!("https://{}:6443", CONTROL_PLANE.v4), user)
    }

    pub fn kubeconfig_for(server: &str, user: User) -> String {
        let authority = format!("{FILES}/apiserver.crt");
        json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "lab",
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
            "clusters": [{
                "name": "lab",
                "cluster": {"server": server, "certificate-authority": authority},
            }],
            "users": [{"name": "lab", "user": {"token": user.token()}}],
        })
        .to_string()
    }

    /// Makes `kubectl` and `$KUBECONFIG` work on `host`.
    pub fn admit(&self, host: &Host) -> Result<()> {
        fs::copy(self.host.file("apiserver.crt"), host.file("apiserver.crt"))?;
        Ok(fs::write(host.file("kubeconfig"), Self::kubeconfig(User::Admin))?)
    }

    fn start(flag: &'static str) -> Result<Self> {
        let installed = cache::kubernetes()?.join("bin/kube-apiserver").exists();
        ensure!(installed, "Kubernetes is not installed: `cargo xtask lab` installs it");
        let host = Host::new("control-plane")?;
        // The certificate names this address, which must work while no LAN is plugged in.
        host.ip(&format!("link set lo up\naddress add {}/32 dev lo", CONTROL_PLANE.v4))?;
        let [admin, nobody, tracer] = [User::Admin, User::Nobody, User::Tracer].map(User::token);
        let tokens = format!("{admin},admin,1,system:masters\n{nobody},nobody,2\n{tracer},tracer,3,tracers\n");
        fs::write(host.file("tokens.csv"), tokens)?;
        fs::write(host.file("kubeconfig"), Self::kubeconfig(User::Admin))?;
        host.sh("cd; openssl ecparam -name prime256v1 -genkey -noout -out accounts.key
             openssl req -x509 -key accounts.key -subj /CN=clients -out clients.crt")?;

        let etcd = host.spawn(host::command("etcd")?.arg(format!("--data-dir={FILES}/etcd")))?;
        let mut server = spawn_server(&host, flag)?;
        // The server writes its key after its certificate.
        wait::until("the API server's certificate", || {
            server.ensure_running()?;
            Ok(host.file("apiserver.key").exists().then_some(()))
        })?;
        let port = format!("--port={}", api::PORT);
        let gateway = host.spawn(host::command("kubectl")?.args(["proxy", &port]))?;
        let api = Api::new(host.clone());
        let mut control_plane = Self { host, api, processes: Some(Processes { gateway, server, etcd, flag }) };
        control_plane.wait_until_ready()?;
        Ok(control_plane)
    }

    /// Kills the API server, as a crash would. etcd keeps its objects.
    pub fn kill_server(&mut self) -> Result<()> {
        let server = &mut self.processes.as_mut().context(ELSEWHERE)?.server;
        server.signal(Signal::KILL)?;
        server.wait().map(drop)
    }

    pub fn restart_server(&mut self) -> Result<()> {
        let processes = self.processes.as_mut().context(ELSEWHERE)?;
        processes.server = spawn_server(&self.host, processes.flag)?;
        self.wait_until_ready()
    }

    fn wait_until_ready(&mut self) -> Result<()> {
        let Processes { gateway, server, etcd, .. } = self.processes.as_mut().context(ELSEWHERE)?;
        // Several control planes may be starting at once on few processors.
        wait::within(wait::PATIENCE * 4, "the API server", || {
            server.ensure_running()?;
            Ok(self.api.is_ready().then_some(()))
        })
        .with_context(|| format!("{}{}{}", etcd.log(), server.log(), gateway.log()))
    }
}

fn spawn_server(host: &Host, flag: &str) -> Result<Process> {
    host.spawn(host::command("kube-apiserver")?.args([
        "--etcd-servers=http://127.0.0.1:2379",
        &format!("--advertise-address={}", CONTROL_PLANE.v4),
        &format!("--cert-dir={FILES}"),
        &format!("--token-auth-file={FILES}/tokens.csv"),
        &format!("--client-ca-file={FILES}/clients.crt"),
        "--authorization-mode=RBAC",
        "--service-account-issuer=https://kubernetes.default.svc",
        &format!("--service-account-key-file={FILES}/accounts.key"),
        &format!("--service-account-signing-key-file={FILES}/accounts.key"),
        &format!("--service-cluster-ip-range={SERVICE_CIDRS}"),
        flag,
        "--enable-priority-and-fairness=false",
    ]))
}
