# Without the Containers feature there is no HNS, and so no network.
$networks = @(if (Get-Service -Name hns -ErrorAction SilentlyContinue) { Get-HnsNetwork })
ConvertTo-Json -Compress -Depth 10 -InputObject $networks
