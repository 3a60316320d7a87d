//! `--controllers`: which controllers to run.

use std::str::FromStr;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Controller {
    Node,
    Lifecycle,
    Service,
    Route,
    Ipam,
}

impl Controller {
    pub(super) const ALL: [Self; 5] = [Self::Node, Self::Lifecycle, Self::Service, Self::Route, Self::Ipam];
}

/// One item of the list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Selection {
    /// `*`: every controller that no other item names.
    All,
    /// `NAME`
    Enable(Controller),
    /// `-NAME`
    Disable(Controller),
    /// What a stray comma leaves.
    Empty,
}

impl FromStr for Selection {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim() {
            "*" => Ok(Self::All),
            "" => Ok(Self::Empty),
            text => match text.strip_prefix('-') {
                Some(name) => controller_named(name).map(Self::Disable),
                None => controller_named(text).map(Self::Enable),
            },
        }
    }
}

fn controller_named(name: &str) -> Result<Controller, &'static str> {
    match name {
        "cloud-node" | "cloud-node-controller" => Ok(Controller::Node),
        "cloud-node-lifecycle" | "cloud-node-lifecycle-controller" => Ok(Controller::Lifecycle),
        "service" | "service-lb-controller" => Ok(Controller::Service),
        "route" | "node-route-controller" => Ok(Controller::Route),
        "node-ipam" => Ok(Controller::Ipam),
        _ => Err("expected *, or one of cloud-node, cloud-node-lifecycle, service, route and node-ipam"),
    }
}

/// As in Kubernetes' own controller managers, the first item that names a controller decides.
pub(super) fn is_selected(list: &[Selection], controller: Controller) -> bool {
    for item in list {
        match *item {
            Selection::Enable(named) if named == controller => return true,
            Selection::Disable(named) if named == controller => return false,
            _ => {}
        }
    }
    list.contains(&Selection::All)
}
