//! A whole lab: the network, Kubernetes on it, and the dashboard's Service and pod.

use std::{collections::BTreeMap, net::SocketAddr};

use anyhow::{Context, Result};

use crate::{
    client::{Connection, Dial, Sees},
    cluster::{
        ControlPlane, Mode,
        api::{Api, Kind},
        objects::{self, Pod, Service},
        proxy::{KubeProxy, Settings},
    },
    host::{Host, Process},
    network::{
        Network,
        plan::{Addresses, CONTROL_PLANE, DASHBOARD, NODE_PORT, Node, POD_PORT},
    },
    server::Server,
};

#[derive(Clone, Debug)]
pub struct Options {
    pub mode: Mode,
    /// The nodes that run kube-proxy, which is most of a lab's cost. The others only carry pods.
    pub kube_proxy: BTreeMap<Node, Settings>,
}

impl Options {
    pub fn new(mode: Mode, proxied: &[Node]) -> Self {
        Self { mode, kube_proxy: proxied.iter().map(|&node| (node, Settings::default())).collect() }
    }
}

pub struct Lab {
    pub mode: Mode,
    pub network: Network,
    /// Absent only while the lab is dropped.
    control_plane: Option<ControlPlane>,
    proxies: BTreeMap<Node, KubeProxy>,
    pods: Vec<(Pod, Addresses)>,
    services: BTreeMap<(String, String), Service>,
    servers: Vec<Process>,
    syncs: u16,
}

impl Lab {
    /// A lab with kube-proxy on master1.
    pub fn start(mode: Mode) -> Result<Self> {
        Self::with(&Options::new(mode, &[Node::Master1]))
    }

    /// Returns once the dashboard answers on the NodePort of each node with kube-proxy, in both families.
    pub fn with(options: &Options) -> Result<Self> {
        let network = Network::new(options.mode)?;
        let control_plane = ControlPlane::take()?;
        network.plug(&control_plane.host, CONTROL_PLANE)?;
        for node in Node::ALL {
            control_plane.admit(network.node(node))?;
            control_plane.api.apply(Kind::Node, objects::node(node))?;
        }
        let mut lab = Self {
            mode: options.mode,
            network,
            control_plane: Some(control_plane),
            proxies: BTreeMap::new(),
            pods: Vec::new(),
            services: BTreeMap::new(),
            servers: Vec::new(),
            syncs: 0,
        };
        lab.apply_pod(Pod::default())?;
        lab.apply_service(Service::default())?;
        // With everything written first, each kube-proxy syncs only once.
        let marks = lab.write_marker()?;
        for (&node, settings) in &options.kube_proxy {
            lab.proxies.insert(node, KubeProxy::start(lab.node(node), lab.mode, settings)?);
        }
        lab.wait_for_rules(&marks)?;
        for ip in options.kube_proxy.keys().flat_map(|node| node.addresses().both()) {
            Dial::to((ip, NODE_PORT).into()).wait_for(lab.client(), &Sees::greeting(DASHBOARD))?;
        }
        Ok(lab)
    }

    pub fn node(&self, node: Node) -> &Host {
        self.network.node(node)
    }

    /// The node that most tests break and watch.
    pub fn master1(&self) -> &Host {
        self.node(Node::Master1)
    }

    pub fn client(&self) -> &Host {
        &self.network.client
    }

    /// Connects once from the client, and fails unless it sees `expected`.
    pub fn connect(&self, to: SocketAddr, expected: &Sees) -> Result<Connection> {
        Dial::to(to).expect(self.client(), expected)
    }

    /// Connects once to the dashboard through master1, and fails unless it answers.
    pub fn visit_dashboard(&self) -> Result<Connection> {
        self.connect(Node::Master1.node_port(), &Sees::greeting(DASHBOARD))
    }

    /// Makes a pod, or relabels the one of that name, and updates every EndpointSlice.
    pub fn apply_pod(&mut self, pod: Pod) -> Result<()> {
        let addresses = match self.pods.iter().position(|(known, _)| known.name == pod.name) {
            Some(index) => self.pods.remove(index).1,
            None => {
                let (host, addresses) = self.network.add_pod(&pod.name, pod.node)?;
                if pod.serves {
                    self.serve(&host, &Server::on_port(&pod.name, POD_PORT))?;
                }
                addresses
            }
        };
        self.api().apply(Kind::Pod, pod.object(addresses))?;
        self.pods.push((pod, addresses));
        self.services.values().try_for_each(|service| self.write_slices(service, &self.pods))
    }

    /// Makes or changes a Service and its EndpointSlices.
    pub fn apply_service(&mut self, service: Service) -> Result<()> {
        self.api().apply(Kind::Service, service.object())?;
        self.write_slices(&service, &self.pods)?;
        self.services.insert((service.namespace.clone(), service.name.clone()), service);
        Ok(())
    }

    /// Runs a server on `host` for as long as the lab lasts.
    pub fn serve(&mut self, host: &Host, server: &Server) -> Result<()> {
        self.servers.push(server.start(host)?);
        Ok(())
    }

    /// Keeps a process running for as long as the lab lasts.
    pub fn keep(&mut self, process: Process) {
        self.servers.push(process);
    }

    pub fn freeze(&mut self, node: Node) -> Result<()> {
        self.proxies.get_mut(&node).with_context(|| format!("{node} runs no kube-proxy"))?.freeze()
    }

    pub fn thaw(&mut self, node: Node) -> Result<()> {
        self.proxies.get_mut(&node).with_context(|| format!("{node} runs no kube-proxy"))?.thaw()
    }

    /// Kills a node's kube-proxy, starts one with the usual settings, and waits for its rules.
    pub fn restart_proxy(&mut self, node: Node) -> Result<()> {
        self.proxies.remove(&node);
        self.proxies.insert(node, KubeProxy::start(self.node(node), self.mode, &Settings::default())?);
        self.sync()
    }

    pub fn control_plane(&mut self) -> &mut ControlPlane {
        self.control_plane.as_mut().expect("the lab is not being dropped")
    }

    /// Waits until each running kube-proxy has applied all that the API server holds.
    pub fn sync(&mut self) -> Result<()> {
        let marks = self.write_marker()?;
        self.wait_for_rules(&marks)
    }

    /// Changes the Service `default/lab-sync`, and returns what will show up in the rules.
    ///
    /// Watches are ordered, and the endpoint gets a rule only when the Service and its slice
    /// agree on the new port name. So that rule follows every earlier change of either kind.
    fn write_marker(&mut self) -> Result<[String; 2]> {
        self.syncs += 1;
        let (name, namespace, port) = ("lab-sync", "default", 20000 + self.syncs);
        let pod = Pod { name: name.into(), namespace: namespace.into(), app: name.into(), ..Pod::default() };
        let service = Service {
            name: name.into(),
            namespace: namespace.into(),
            app: name.into(),
            port_name: format!("sync-{}", self.syncs),
            target_port: port,
            node_port: 0,
            cluster_ip: 250,
            ..Service::default()
        };
        let nowhere = pod.node.pod_subnet(250);
        self.api().apply(Kind::Service, service.object())?;
        self.write_slices(&service, &[(pod, nowhere)])?;
        Ok([format!("{}:{port}", nowhere.v4), format!("[{}]:{port}", nowhere.v6)])
    }

    fn wait_for_rules(&mut self, marks: &[String]) -> Result<()> {
        self.proxies.values_mut().try_for_each(|proxy| proxy.wait_for_rules(marks))
    }

    fn write_slices(&self, service: &Service, pods: &[(Pod, Addresses)]) -> Result<()> {
        let mut slices = service.slices(pods).into_iter();
        slices.try_for_each(|slice| self.api().apply(Kind::EndpointSlice, slice))
    }

    pub fn api(&self) -> &Api {
        &self.control_plane.as_ref().expect("the lab is not being dropped").api
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        self.proxies.clear();
        if let Some(Err(error)) = self.control_plane.take().map(ControlPlane::give_back) {
            eprintln!("lab: discarding a control plane that could not be emptied: {error:#}");
        }
    }
}
