//! The Nodes as pools see them, with the VM and the set of each where those matter.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use azure_ccm_arm::Priority;
use azure_ccm_backoff::Backoff;
use azure_ccm_component::{
    events::ObjectRef,
    node::{NodeView, UNINITIALIZED},
    watch::{Index, ObjectKey},
};
use azure_ccm_lb::{Lookup, Node, Settings, VmSetRef};
use azure_ccm_node_identity::{Unidentified, is_unmanaged};
use azure_ccm_vmset::{Detail, Error, Freshness, ProviderId, Read};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep_until},
};

use crate::context::Machines;

const AUTOSCALER_TAINT: &str = "ToBeDeletedByClusterAutoscaler";
/// A new Node is about to be given its provider ID, which saves a search by name.
const INITIALISATION: Duration = Duration::from_secs(10);

pub(super) struct Members {
    machines: Machines,
    settings: Settings,
    index: Index<NodeView>,
    known: HashMap<ObjectKey, Member>,
    /// Changes that are still to be taken in.
    pub(super) unseen: HashSet<ObjectKey>,
    /// Azure is not asked until there is a Service.
    pub(super) is_needed: bool,
    lookups: JoinSet<Vec<Answer>>,
}

struct Member {
    view: Arc<NodeView>,
    node: Node,
    /// When to ask about its VM, unless that is settled.
    ask_at: Option<Instant>,
    failures: u32,
}

struct Answer {
    view: Arc<NodeView>,
    machine: Lookup<ProviderId>,
    set: Lookup<VmSetRef>,
    is_final: bool,
}

impl Members {
    pub(super) fn new(machines: Machines, settings: Settings, index: Index<NodeView>) -> Self {
        Self {
            machines,
            settings,
            index,
            known: HashMap::new(),
            unseen: HashSet::new(),
            is_needed: false,
            lookups: JoinSet::new(),
        }
    }

    pub(super) fn all(&self) -> Vec<Node> {
        self.known.values().map(|member| member.node.clone()).collect()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.known.is_empty()
    }

    pub(super) fn subject(&self, name: &str) -> Option<ObjectRef> {
        self.known.get(name).map(|member| member.view.object_ref())
    }

    /// Gives whether anything that pools depend on has changed, and the Nodes that have become Ready.
    pub(super) fn update(&mut self, keys: HashSet<ObjectKey>) -> (bool, Vec<Node>) {
        let (mut changed, mut recovered) = (false, Vec::new());
        for key in std::mem::take(&mut self.unseen).into_iter().chain(keys) {
            let before = self.known.remove(&key);
            let Some(view) = self.index.get(&key) else {
                changed |= before.is_some();
                continue;
            };
            let mut member = self.member(view);
            if let Some(before) = before.as_ref().filter(|before| is_same_machine(&before.view, &member.view)) {
                (member.node.machine, member.node.set) = (before.node.machine.clone(), before.node.set.clone());
                (member.ask_at, member.failures) = (before.ask_at, before.failures);
                recovered.extend((member.view.is_ready() && !before.view.is_ready()).then(|| member.node.clone()));
            }
            changed |= before.is_none_or(|before| before.node != member.node);
            self.known.insert(key, member);
        }
        (changed, recovered)
    }

    fn member(&self, view: Arc<NodeView>) -> Member {
        let departing = view.deleting || view.has_taint(AUTOSCALER_TAINT);
        let mut node = Node::new(&self.settings, Arc::clone(&view.name), Arc::clone(&view.uid), departing, |key| {
            view.labels.get(key)
        });
        node.addresses = view.internal_ips().collect();
        let mut ask_at = Some(Instant::now());
        match view.provider_id.as_deref().map(str::parse) {
            Some(Ok(id)) => node.machine = Lookup::Found(id),
            None if !is_unmanaged(&view) => {
                ask_at = ask_at.map(|now| if view.has_taint(UNINITIALIZED) { now + INITIALISATION } else { now })
            }
            _ => (node.machine, node.set, ask_at) = (Lookup::Nothing, Lookup::Nothing, None),
        }
        Member { view, node, ask_at, failures: 0 }
    }

    /// Asks now what would be asked in time.
    pub(super) async fn look_up_all(&mut self) {
        self.is_needed = true;
        for ask_at in self.known.values_mut().filter_map(|member| member.ask_at.as_mut()) {
            *ask_at = Instant::now();
        }
        if self.open().next().is_some() {
            self.look_up().await;
        }
    }

    fn needs_sets(&self) -> bool {
        self.is_needed && Node::need_sets(&self.settings, self.known.values().map(|member| &member.node))
    }

    /// The Nodes to be asked about, and when.
    fn open(&self) -> impl Iterator<Item = (Instant, &Arc<NodeView>)> {
        let (needs_sets, needs_machines) = (self.needs_sets(), self.is_needed && Node::need_machines(&self.settings));
        let is_open = move |member: &&Member| needs_sets || (needs_machines && member.node.machine.found().is_none());
        self.known.values().filter(is_open).filter_map(|member| Some((member.ask_at?, &member.view)))
    }

    /// Ends when Azure has answered about some Nodes. It loses nothing if it is cancelled.
    pub(super) async fn look_up(&mut self) {
        if self.lookups.is_empty() {
            let Some(first) = self.open().map(|(ask_at, _)| ask_at).min() else { return std::future::pending().await };
            sleep_until(first).await;
            let due =
                self.open().filter(|(ask_at, _)| *ask_at <= Instant::now()).map(|(_, view)| Arc::clone(view)).collect();
            self.lookups.spawn(ask(self.machines.clone(), due, self.needs_sets()));
        }
        for Answer { view, machine, set, is_final } in self.lookups.join_next().await.into_iter().flatten().flatten() {
            let Some(member) = self.known.get_mut(&view.name).filter(|member| is_same_machine(&member.view, &view))
            else {
                continue;
            };
            let is_complete = set != Lookup::Pending;
            (member.node.machine, member.node.set) = (machine, set);
            member.failures += u32::from(!is_final);
            let wait = if is_final {
                Duration::ZERO
            } else {
                Backoff::new(Duration::from_secs(2), Duration::from_mins(5)).delay(member.failures)
            };
            member.ask_at = (!is_final || !is_complete).then(|| Instant::now() + wait);
        }
    }
}

fn is_same_machine(a: &NodeView, b: &NodeView) -> bool {
    (&a.uid, &a.provider_id, is_unmanaged(a)) == (&b.uid, &b.provider_id, is_unmanaged(b))
}

async fn ask(machines: Machines, views: Vec<Arc<NodeView>>, needs_sets: bool) -> Vec<Answer> {
    let read = Read::new(Freshness::Ttl, Priority::Normal);
    let ids = machines.identify(&views.iter().map(|view| &**view).collect::<Vec<_>>(), Detail::Kind, read).await;
    let registry = &machines.registry;
    let answer = |(view, id): (Arc<NodeView>, Result<ProviderId, Unidentified>)| async move {
        let (machine, set, is_final) = match id {
            Ok(id) if !needs_sets => (Lookup::Found(id), Lookup::Pending, true),
            Ok(id) => match registry.parent(&id, read).await {
                Ok(parent) => (
                    Lookup::Found(id),
                    parent.map_or(Lookup::Nothing, |set| Lookup::Found(VmSetRef::new(set.id, set.has_model))),
                    true,
                ),
                Err(Error::Azure(_)) => (Lookup::Found(id), Lookup::Pending, false),
                Err(_) => (Lookup::Found(id), Lookup::Nothing, false),
            },
            Err(Unidentified::Unknown(Error::Azure(_))) => (Lookup::Pending, Lookup::Pending, false),
            Err(_) => (Lookup::Nothing, Lookup::Nothing, false),
        };
        Answer { view, machine, set, is_final }
    };
    azure_ccm_inventory::buffered(views.into_iter().zip(ids).map(answer).collect::<Vec<_>>()).await
}
