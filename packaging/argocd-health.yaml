# kubectl -n argocd patch configmap argocd-cm --patch-file argocd-health.yaml
data:
  resource.customizations.health.nodeagent.internal_MaintenancePolicy: &health |
    local status = obj.status or {}
    if status.observedGeneration ~= obj.metadata.generation then
      return {status = "Progressing", message = "the controller has yet to see it"}
    end
    local conditions = {}
    for _, condition in ipairs(status.conditions or {}) do
      conditions[condition.type] = condition
    end
    local ready, stalled = conditions.Ready or {}, conditions.Stalled or {}
    -- These may last for weeks, and are as someone meant them.
    local waits = {Suspended = true, Paused = true, AwaitingApproval = true, Frozen = true, OutsideWindow = true}
    if stalled.status == "True" then
      return {status = "Degraded", message = stalled.message}
    elseif ready.status == "True" or ready.reason == "Superseded" then
      return {status = "Healthy", message = ready.message}
    elseif waits[ready.reason or ""] then
      return {status = "Suspended", message = ready.message}
    end
    return {status = "Progressing", message = ready.message}
  resource.customizations.health.nodeagent.internal_Rollout: *health
