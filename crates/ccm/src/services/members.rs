//! Hands each change of a Node to the engine, with the Node's VM and set where those matter.

use std::{
    collections::{HashMap, HashSet},
    future::pending,
    sync::Arc,
    time::Duration,
};

use azure_ccm_arm::{Error as AzureError, Priority};
use azure_ccm_backoff::Backoff;
use azure_ccm_component::{
    events::ObjectRef,
    node::{NodeView, UNINITIALIZED},
    watch::{Index, ObjectKey},
};
use azure_ccm_lb::{Engine, Lookup, Node, NodeFlags, Settings};
use azure_ccm_node_identity::Unidentified;
use azure_ccm_vmset::{Detail, Error, Freshness, Read};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep_until},
};

use super::vm_lookup::{VmAndSet, vm_and_set};
use crate::context::Machines;

const AUTOSCALER_TAINT: &str = "ToBeDeletedByClusterAutoscaler";
/// A new Node is about to be given its provider ID, which saves a search by name.
const INITIALISATION: Duration = Duration::from_secs(10);
const RETRIES: Backoff = Backoff::new(Duration::from_secs(2), Duration::from_mins(5));
/// Failed lookups in a row that users are not troubled with.
const QUIET_FAILURES: u32 = 4;

pub(super) struct Members {
    machines: Machines,
    settings: Settings,
    index: Index<NodeView>,
    known: HashMap<ObjectKey, Member>,
    /// When Azure is next to be asked about some Node.
    next_lookup: Option<Instant>,
    lookups: JoinSet<Vec<Answer>>,
}

struct Member {
    view: Arc<NodeView>,
    /// Shared with the engine.
    node: Arc<Node>,
    /// When to ask about the Node's VM, unless all is known.
    ask_at: Option<Instant>,
    failures: u32,
}

/// What Azure has said of one Node.
pub(super) struct Answer {
    view: Arc<NodeView>,
    vm: VmAndSet,
}

impl Members {
    pub(super) fn new(machines: Machines, settings: Settings, index: Index<NodeView>) -> Self {
        Self { machines, settings, index, known: HashMap::new(), next_lookup: None, lookups: JoinSet::new() }
    }

    pub(super) fn object_ref(&self, name: &str) -> Option<ObjectRef> {
        self.known.get(name).map(|member| member.view.object_ref())
    }

    pub(super) fn nodes_changed(&mut self, keys: HashSet<ObjectKey>, engine: &mut Engine) {
        let mut has_changed = false;
        for key in keys {
            let before = self.known.remove(&key);
            let Some(view) = self.index.get(&key) else {
                has_changed |= before.is_some();
                match before {
                    Some(before) if self.index.was_deleted(&before.view.uid) => engine.delete_node(&key),
                    Some(_) => engine.forget_node(&key),
                    None => {}
                }
                continue;
            };
            let mut member = self.new_member(view);
            if let Some(before) = before.as_ref().filter(|before| is_same_machine(&before.view, &member.view)) {
                let node = Arc::make_mut(&mut member.node);
                node.machine = before.node.machine.clone();
                node.set = before.node.set.clone();
                member.ask_at = before.ask_at;
                member.failures = before.failures;
                if member.view.is_ready() && !before.view.is_ready() {
                    engine.node_recovered(&key);
                }
            }
            match before.filter(|before| before.node == member.node) {
                Some(before) => member.node = before.node,
                None => {
                    engine.apply_node(Arc::clone(&member.node));
                    has_changed = true;
                }
            }
            self.known.insert(key, member);
        }
        if has_changed {
            self.schedule_lookup();
        }
    }

    fn new_member(&self, view: Arc<NodeView>) -> Member {
        let flags = NodeFlags {
            is_excluded: view.is_excluded_from_load_balancers(),
            is_unmanaged: view.is_unmanaged(),
            is_departing: view.deleting || view.has_taint(AUTOSCALER_TAINT),
            is_draining: view.draining().is_some(),
            is_ready: view.is_ready(),
        };
        let label = |key: &str| view.labels.get(key);
        let mut node = Node::new(&self.settings, Arc::clone(&view.name), Arc::clone(&view.uid), flags, label);
        node.addresses = view.internal_ips().collect();
        node.addresses.shrink_to_fit();
        node.set_drain_record(view.admin_state_down.as_deref().unwrap_or_default());
        let mut ask_at = Some(Instant::now());
        let provider_id = if view.has_foreign_provider_id() { None } else { view.provider_id.as_deref() };
        match provider_id.map(str::parse) {
            Some(Ok(id)) => node.machine = Lookup::Found(id),
            None if !flags.is_unmanaged => {
                if view.has_taint(UNINITIALIZED) && view.provider_id.is_none() {
                    ask_at = Some(Instant::now() + INITIALISATION);
                }
            }
            Some(Err(_)) | None => {
                node.machine = Lookup::Nothing;
                node.set = Lookup::Nothing;
                ask_at = None;
            }
        }
        Member { view, node: Arc::new(node), ask_at, failures: 0 }
    }

    fn needs_sets(&self) -> bool {
        Node::need_sets(&self.settings, self.known.values().map(|member| &*member.node))
    }

    /// The Nodes whose VM or set is still to be looked up, each with the time of its next lookup.
    fn unanswered(&self) -> impl Iterator<Item = (Instant, &Arc<NodeView>)> {
        let needs_sets = self.needs_sets();
        let needs_machines = Node::need_machines(&self.settings);
        let is_open = move |member: &&Member| needs_sets || (needs_machines && member.node.machine.found().is_none());
        self.known.values().filter(is_open).filter_map(|member| Some((member.ask_at?, &member.view)))
    }

    fn schedule_lookup(&mut self) {
        self.next_lookup = self.unanswered().map(|(ask_at, _)| ask_at).min();
    }

    /// Waits for Azure's answers about some Nodes. It loses nothing if it is cancelled.
    pub(super) async fn look_up(&mut self) -> Vec<Answer> {
        if self.lookups.is_empty() {
            let Some(due) = self.next_lookup else { return pending().await };
            sleep_until(due).await;
            let due = self.unanswered().filter(|(ask_at, _)| *ask_at <= Instant::now());
            let views = due.map(|(_, view)| Arc::clone(view)).collect();
            self.lookups.spawn(ask(self.machines.clone(), views, self.needs_sets()));
        }
        self.lookups.join_next().await.and_then(Result::ok).unwrap_or_default()
    }

    /// Looks up every Node that awaits a lookup now, without waiting until each is due.
    pub(super) async fn look_up_all(&self) -> Vec<Answer> {
        let views: Vec<_> = self.unanswered().map(|(_, view)| Arc::clone(view)).collect();
        if views.is_empty() { Vec::new() } else { ask(self.machines.clone(), views, self.needs_sets()).await }
    }

    pub(super) fn apply_answers(&mut self, answers: Vec<Answer>, engine: &mut Engine) {
        for Answer { view, vm: VmAndSet { machine, set, error } } in answers {
            let Some(member) = self.known.get_mut(&view.name).filter(|member| is_same_machine(&member.view, &view))
            else {
                continue;
            };
            let has_failed = error.is_some();
            member.failures += u32::from(has_failed);
            member.ask_at = if has_failed {
                Some(Instant::now() + RETRIES.delay(member.failures))
            } else {
                // The set is asked for if it comes to matter.
                (set == Lookup::Pending).then(Instant::now)
            };
            let node = Arc::make_mut(&mut member.node);
            node.machine = machine;
            node.set = set;
            engine.apply_node(Arc::clone(&member.node));
            if let Some(Unidentified::Unknown(error)) = &error
                && (member.failures > QUIET_FAILURES || matches!(error, Error::Azure(AzureError::Forbidden(_))))
            {
                engine.node_lookup_failed(&view.name, error);
            }
        }
        self.schedule_lookup();
    }
}

fn is_same_machine(a: &NodeView, b: &NodeView) -> bool {
    a.uid == b.uid && a.provider_id == b.provider_id && a.is_unmanaged() == b.is_unmanaged()
}

async fn ask(machines: Machines, views: Vec<Arc<NodeView>>, needs_sets: bool) -> Vec<Answer> {
    let read = Read::new(Freshness::Ttl, Priority::Normal);
    // A Node that k3s or RKE2 has named may be an Azure VM all the same, and is sought by its name.
    let sought = |view: &Arc<NodeView>| match view.has_foreign_provider_id() {
        true => Arc::new(NodeView { provider_id: None, ..NodeView::clone(view) }),
        false => Arc::clone(view),
    };
    let sought: Vec<_> = views.iter().map(sought).collect();
    let ids = machines.identify(&sought.iter().map(AsRef::as_ref).collect::<Vec<_>>(), Detail::Kind, read).await;
    let registry = &machines.registry;
    let answer = |(view, id)| async move { Answer { view, vm: vm_and_set(registry, id, needs_sets, read).await } };
    azure_ccm_inventory::buffered(views.into_iter().zip(ids).map(answer).collect::<Vec<_>>()).await
}
