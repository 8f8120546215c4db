# A three-tier application for docs/tutorial.md. Each tier answers with its name
# and the next one's answer, so a working store says "web api db".
apiVersion: v1
kind: Namespace
metadata: {name: store}
---
apiVersion: v1
kind: Namespace
metadata: {name: street}
---
apiVersion: v1
kind: Service
metadata: {name: web, namespace: store}
spec:
  selector: {app: web}
  ports: [{port: 80, targetPort: 8080}]
---
apiVersion: v1
kind: Service
metadata: {name: api, namespace: store}
spec:
  selector: {app: api}
  ports: [{port: 80, targetPort: 9000}]
---
apiVersion: v1
kind: Service
metadata: {name: db, namespace: store}
spec:
  selector: {app: db}
  ports: [{port: 5432, targetPort: 5432}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: web, namespace: store}
spec:
  selector:
    matchLabels: {app: web}
  template:
    metadata:
      labels: {app: web}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: main
          image: busybox:1.37
          ports: [{containerPort: 8080}]
          readinessProbe: {tcpSocket: {port: 8080}, periodSeconds: 1}
          command: [sh, -c, 'mkdir -p /www/cgi-bin && cd /www && echo "$PAGE" >cgi-bin/index.cgi && chmod +x cgi-bin/* && exec httpd -f -p 8080']
          env:
            - name: PAGE
              value: |
                #!/bin/sh
                printf 'Content-Type: text/plain\r\n\r\n'
                echo web $(timeout 2 wget -qO- $API_SERVICE_HOST:$API_SERVICE_PORT || echo FAILED)
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: api, namespace: store}
spec:
  selector:
    matchLabels: {app: api}
  template:
    metadata:
      labels: {app: api}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: main
          image: busybox:1.37
          ports: [{containerPort: 9000}]
          readinessProbe: {tcpSocket: {port: 9000}, periodSeconds: 1}
          command: [sh, -c, 'mkdir -p /www/cgi-bin && cd /www && echo "$PAGE" >cgi-bin/index.cgi && chmod +x cgi-bin/* && exec httpd -f -p 9000']
          env:
            - name: PAGE
              value: |
                #!/bin/sh
                printf 'Content-Type: text/plain\r\n\r\n'
                echo api $(timeout 2 wget -qO- $DB_SERVICE_HOST:$DB_SERVICE_PORT || echo FAILED)
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: db, namespace: store}
spec:
  selector:
    matchLabels: {app: db}
  template:
    metadata:
      labels: {app: db}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: main
          image: busybox:1.37
          ports: [{containerPort: 5432}]
          readinessProbe: {tcpSocket: {port: 5432}, periodSeconds: 1}
          command: [sh, -c, 'mkdir -p /www/cgi-bin && cd /www && echo "$PAGE" >cgi-bin/index.cgi && chmod +x cgi-bin/* && exec httpd -f -p 5432']
          env:
            - name: PAGE
              value: |
                #!/bin/sh
                printf 'Content-Type: text/plain\r\n\r\n'
                echo db
---
apiVersion: v1
kind: Pod
metadata: {name: customer, namespace: street, labels: {app: customer}}
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - {name: main, image: 'busybox:1.37', command: [sleep, inf]}
---
apiVersion: v1
kind: Pod
metadata: {name: stranger, namespace: street, labels: {app: stranger}}
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - {name: main, image: 'busybox:1.37', command: [sleep, inf]}
