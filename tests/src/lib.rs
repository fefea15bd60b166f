//! What tests share: the lab of real nodes, a simulated node and cluster, and the harness that exhausts a plan.

pub mod exhaust;
pub mod lab;
pub mod simulated;
