//! Everyone but the controllers: VMs and their kubelets, the users of Services, cluster-autoscaler, other clusters, and
//! Azure's other clients.

mod autoscaler;
mod evictions;
mod machines;
mod other_clients;
mod other_clusters;
mod service_spec;
mod services;

pub(crate) use self::{
    autoscaler::{AutoscalerState, NODE_GROUPS, autoscale},
    evictions::EVICTION_NOTICE,
    machines::{EXCLUDED, GRACE, Machine, Power, UNINITIALIZED},
    other_clients::{FOREIGN_PREFIX, ForeignPart, OWNERS_PUBLIC_IP},
    other_clusters::{OTHER_CLUSTER, OTHER_CLUSTER_PORT},
    service_spec::{ALLOWED_SOURCE, SHARED_PRIVATE_ADDRESS, ServiceSpec, Typo},
    services::FREE_ADDRESS,
};
