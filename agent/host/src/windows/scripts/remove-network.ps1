$id = [Console]::In.ReadToEnd().Trim()
# kube-proxy's load balancers would outlive their network. The oldest HNS module has no command for them.
if (Get-Command -Name Remove-HnsPolicyList -ErrorAction SilentlyContinue) {
    $endpoints = @(Get-HnsEndpoint | Where-Object { $_.VirtualNetwork -eq $id } | ForEach-Object { "/endpoints/$($_.ID)" })
    Get-HnsPolicyList | Where-Object { $_.References | Where-Object { $endpoints -contains $_ } } |
        ForEach-Object { $_ | Remove-HnsPolicyList | Out-Null }
}
Get-HnsNetwork | Where-Object { $_.ID -eq $id } | ForEach-Object { $_ | Remove-HnsNetwork | Out-Null }
