# Generated from kvbaton/spec by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: modeldeployments.kvbaton.io
spec:
  group: kvbaton.io
  scope: Namespaced
  names:
    kind: ModelDeployment
    plural: modeldeployments
    singular: modeldeployment
    shortNames:
    - mdep
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.decode.replicas
        statusReplicasPath: .status.decode.replicas
        labelSelectorPath: .status.decode.selector
    additionalPrinterColumns:
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Prefill
      type: string
      jsonPath: .status.prefill.summary
    - name: Decode
      type: string
      jsonPath: .status.decode.summary
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
    - name: Autoscaling
      type: string
      jsonPath: .status.conditions[?(@.type=="Autoscaling")].reason
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Model
      type: string
      jsonPath: .spec.model
      priority: 1
    - name: Transport
      type: string
      jsonPath: .status.transfer.transport
      priority: 1
    - name: URL
      type: string
      jsonPath: .status.url
      priority: 1
    schema:
      openAPIV3Schema:
        description: A language model, served with prefill and decode on separate vLLM engines.
        type: object
        required:
        - spec
        properties:
          spec:
            type: object
            required:
            - model
            x-kubernetes-validations:
            - message: decode.kvCache c8 needs kvTransfer.codec c8, as none cannot make floats into int8
              rule: self.decode.kvCache != 'c8' || self.kvTransfer.codec == 'c8'
            - message: 'decode.kvCache c8 has no attention kernel on cuda: set it to auto'
              rule: self.decode.kvCache != 'c8' || !has(self.accelerator) || self.accelerator != 'cuda'
            - message: 'the upstream connector copies floats as they are, so it cannot fill a C8 cache: set decode.kvCache
                to auto'
              rule: self.kvTransfer.connector != 'upstream' || self.decode.kvCache == 'auto'
            - message: the upstream connector needs one role's tensorParallel to be a multiple of the other's
              rule: self.kvTransfer.connector != 'upstream' || self.router.split == 'never' || self.prefill.tensorParallel
                < 1 || self.decode.tensorParallel < 1 || self.prefill.tensorParallel % self.decode.tensorParallel
                == 0 || self.decode.tensorParallel % self.prefill.tensorParallel == 0
            - message: 'engineArgs asks for context parallelism (--decode-context-parallel-size or --prefill-context-parallel-size),
                whose caches kvbaton''s connector cannot hand over: remove the flag, or set kvTransfer.connector
                to upstream'
              rule: self.kvTransfer.connector == 'upstream' || !(has(self.engineArgs) && self.engineArgs.exists(arg,
                type(arg) in [string] && (arg.startsWith('--prefill-c') || arg.startsWith('--prefill_c') || arg.startsWith('-pc')
                || arg.startsWith('--dec') || arg.startsWith('-dcp'))))
            - message: 'prefill.engineArgs asks for context parallelism (--decode-context-parallel-size or --prefill-context-parallel-size),
                whose caches kvbaton''s connector cannot hand over: remove the flag, or set kvTransfer.connector
                to upstream'
              rule: self.kvTransfer.connector == 'upstream' || !(has(self.prefill.engineArgs) && self.prefill.engineArgs.exists(arg,
                type(arg) in [string] && (arg.startsWith('--prefill-c') || arg.startsWith('--prefill_c') || arg.startsWith('-pc')
                || arg.startsWith('--dec') || arg.startsWith('-dcp'))))
            - message: 'decode.engineArgs asks for context parallelism (--decode-context-parallel-size or --prefill-context-parallel-size),
                whose caches kvbaton''s connector cannot hand over: remove the flag, or set kvTransfer.connector
                to upstream'
              rule: self.kvTransfer.connector == 'upstream' || !(has(self.decode.engineArgs) && self.decode.engineArgs.exists(arg,
                type(arg) in [string] && (arg.startsWith('--prefill-c') || arg.startsWith('--prefill_c') || arg.startsWith('-pc')
                || arg.startsWith('--dec') || arg.startsWith('-dcp'))))
            - message: 'hiddenStates are written by kvbaton''s connector on prefill: they need kvTransfer.connector
                kvbaton and router.split always'
              rule: '!has(self.hiddenStates) || self.kvTransfer.connector != ''upstream'' && self.router.split ==
                ''always'''
            - message: 'hiddenStates cannot be gathered from several stages: remove prefill.pipelineParallel'
              rule: '!has(self.hiddenStates) || self.prefill.pipelineParallel <= 1'
            - message: 'a prompt that another connector loads has no hiddenStates: remove prefill.extraConnectors'
              rule: '!has(self.hiddenStates) || (!has(self.prefill.extraConnectors) || size(self.prefill.extraConnectors)
                == 0)'
            - message: 'deterministic serves every request by kvbaton''s hand-over, and none whole: it needs kvTransfer.connector
                kvbaton and router.split always'
              rule: '!self.deterministic || self.kvTransfer.connector != ''upstream'' && self.router.split == ''always'''
            - message: 'under kvTransfer.codec auto, a request''s numbers depend on the link''s speed: set it to
                c8 or none, or remove deterministic'
              rule: '!self.deterministic || self.kvTransfer.codec != ''auto'''
            - message: 'what another connector loads depends on earlier requests: remove both roles'' extraConnectors,
                or deterministic'
              rule: '!self.deterministic || (!has(self.prefill.extraConnectors) || size(self.prefill.extraConnectors)
                == 0) && (!has(self.decode.extraConnectors) || size(self.decode.extraConnectors) == 0)'
            - message: 'with router.split never there are no prefill engines: remove autoscaling.prefill'
              rule: '!has(self.autoscaling) || !has(self.autoscaling.prefill) || self.router.split != ''never'''
            - message: 'the fewest engines of both roles must fit the budget: raise autoscaling.maxDevices, or lower
                minReplicas (replicas, for a role that is not autoscaled)'
              rule: '!has(self.autoscaling) || !has(self.autoscaling.maxDevices) || (self.router.split == ''never''
                ? 0 : (has(self.autoscaling.prefill) ? self.autoscaling.prefill.minReplicas : self.prefill.replicas)
                * self.prefill.tensorParallel * self.prefill.pipelineParallel * self.prefill.dataParallel) + (has(self.autoscaling.decode)
                ? self.autoscaling.decode.minReplicas : self.decode.replicas) * self.decode.tensorParallel * self.decode.pipelineParallel
                * self.decode.dataParallel <= self.autoscaling.maxDevices'
            - rule: (has(self.accelerator) && self.accelerator != 'ascend') || self.ascend.generation != 'A2' ||
                self.router.split == 'never' || self.prefill.nodes < 1 || self.prefill.tensorParallel * self.prefill.pipelineParallel
                * self.prefill.dataParallel <= 8 * self.prefill.nodes
              message: 'each prefill pod would need more than the 8 NPUs of an A2 node: raise prefill.nodes, or
                set ascend.generation or accelerator to what the nodes have'
            - rule: (has(self.accelerator) && self.accelerator != 'ascend') || self.ascend.generation != 'A3' ||
                self.router.split == 'never' || self.prefill.nodes < 1 || self.prefill.tensorParallel * self.prefill.pipelineParallel
                * self.prefill.dataParallel <= 16 * self.prefill.nodes
              message: 'each prefill pod would need more than the 16 NPUs of an A3 node: raise prefill.nodes, or
                set ascend.generation or accelerator to what the nodes have'
            - rule: (has(self.accelerator) && self.accelerator != 'ascend') || self.ascend.generation != 'A2' ||
                self.decode.nodes < 1 || self.decode.tensorParallel * self.decode.pipelineParallel * self.decode.dataParallel
                <= 8 * self.decode.nodes
              message: 'each decode pod would need more than the 8 NPUs of an A2 node: raise decode.nodes, or set
                ascend.generation or accelerator to what the nodes have'
            - rule: (has(self.accelerator) && self.accelerator != 'ascend') || self.ascend.generation != 'A3' ||
                self.decode.nodes < 1 || self.decode.tensorParallel * self.decode.pipelineParallel * self.decode.dataParallel
                <= 16 * self.decode.nodes
              message: 'each decode pod would need more than the 16 NPUs of an A3 node: raise decode.nodes, or set
                ascend.generation or accelerator to what the nodes have'
            - rule: self.kvTransfer.connector != 'upstream' || self.router.split == 'never' || (has(self.accelerator)
                && self.accelerator != 'ascend') || (self.kvTransfer.transport != 'tcp' && self.prefill.tensorParallel
                >= self.decode.tensorParallel)
              message: on Ascend, the upstream connector has no tcp transport, and needs prefill.tensorParallel
                to be at least decode.tensorParallel
            - rule: self.kvTransfer.connector != 'upstream' || self.router.split == 'never' || (has(self.accelerator)
                && self.accelerator != 'ascend') || self.decode.pipelineParallel <= 1
              message: 'on Ascend, the upstream connector has pipeline parallelism on prefill only: remove decode.pipelineParallel,
                or use kvbaton''s connector'
            - rule: self.router.split != 'never' || (has(self.accelerator) && self.accelerator != 'ascend') || !has(self.decode.extraConnectors)
                || size(self.decode.extraConnectors) == 0
              message: 'with router.split never, an Ascend engine must run without connectors to both prefill and
                decode: remove decode.extraConnectors, or split'
            properties:
              model:
                description: A Hugging Face model id, or a folder. With weights on a volume, only the model's name.
                type: string
                maxLength: 1024
                x-kubernetes-validations:
                - message: names no model; give a Hugging Face model id or a folder
                  rule: self.matches(r'^[\pL\pM\pN\pP\pS ]+$') && self.trim() != '' && !self.startsWith('-')
              servedName:
                description: The name that clients ask for. Left out, it is model.
                type: string
                maxLength: 1024
                x-kubernetes-validations:
                - message: is no name; give printable text that does not start with a dash
                  rule: self.matches(r'^[\pL\pM\pN\pP\pS ]+$') && self.trim() != '' && !self.startsWith('-')
              accelerator:
                description: What the engines run on. Left out, ascend on a cluster, and locally what is there.
                type: string
                enum:
                - ascend
                - cuda
                - cpu
              prefill:
                description: The engines that compute prompts.
                type: object
                x-kubernetes-validations:
                - message: dataParallel must be a multiple of nodes, or nodes a multiple of dataParallel
                  rule: self.nodes < 1 || self.dataParallel < 1 || self.dataParallel % self.nodes == 0 || self.nodes
                    % self.dataParallel == 0
                - message: tensorParallel x pipelineParallel x dataParallel must be a multiple of nodes
                  rule: self.nodes < 1 || self.tensorParallel * self.pipelineParallel * self.dataParallel % self.nodes
                    == 0
                - message: maxSurge and maxUnavailable cannot both be 0, unless strategy is Recreate
                  rule: self.strategy == 'Recreate' || self.maxSurge != 0 || self.maxUnavailable != 0
                default:
                  replicas: 1
                  tensorParallel: 1
                  pipelineParallel: 1
                  dataParallel: 1
                  expertParallel: false
                  nodes: 1
                  executor: native
                  strategy: RollingUpdate
                  maxSurge: 1
                  maxUnavailable: 0
                properties:
                  replicas:
                    description: How many engines. Under autoscaling, only how many to start with.
                    type: integer
                    maximum: 1024
                    minimum: 1
                    default: 1
                  tensorParallel:
                    description: Ranks that share each layer.
                    type: integer
                    maximum: 1024
                    minimum: 1
                    default: 1
                  pipelineParallel:
                    description: Stages that share out the layers, each with that many ranks.
                    type: integer
                    maximum: 128
                    minimum: 1
                    default: 1
                  dataParallel:
                    description: Copies of those ranks in each engine, each with its own cache.
                    type: integer
                    maximum: 1024
                    minimum: 1
                    default: 1
                  expertParallel:
                    description: Whether an MoE model's experts are spread over all of an engine's ranks.
                    type: boolean
                    default: false
                  nodes:
                    description: Pods in each engine. They share its ranks equally.
                    type: integer
                    maximum: 128
                    minimum: 1
                    default: 1
                  executor:
                    description: 'What starts the ranks: vLLM''s own launch, or a Ray cluster per engine.'
                    type: string
                    enum:
                    - native
                    - ray
                    default: native
                  engineArgs:
                    description: vLLM flags that override the shared ones. JSON values merge.
                    type: array
                    items:
                      maxLength: 100000
                      pattern: ^(?P<a_flag_and_its_value_as_two_items>-?|-?[^-\x00][^\x00]*|--[^= \x00]*(=[^\x00]*)?)$
                      x-kubernetes-int-or-string: true
                      x-kubernetes-validations: &id002
                      - message: 'vLLM''s --model cannot be set here: set model (the MODEL argument) instead'
                        rule: type(self) in [int] || !((self.startsWith('--m')) && (self in ['--m', '--mo', '--mod',
                          '--mode', '--model'] || self.startsWith('--m.') || self.startsWith('--m=') || self.startsWith('--mo.')
                          || self.startsWith('--mo=') || self.startsWith('--mod.') || self.startsWith('--mod=')
                          || self.startsWith('--mode.') || self.startsWith('--mode=') || self.startsWith('--model.')
                          || self.startsWith('--model=')))
                      - message: 'vLLM''s --host or --port cannot be set here: remove it, or outside a cluster give
                          it to kvbaton itself, before the `--`'
                        rule: type(self) in [int] || !((self.startsWith('--h') || self.startsWith('--p')) && (self
                          in ['--h', '--ho', '--hos', '--host', '--p', '--po', '--por', '--port'] || self.startsWith('--h.')
                          || self.startsWith('--h=') || self.startsWith('--ho.') || self.startsWith('--ho=') ||
                          self.startsWith('--hos.') || self.startsWith('--hos=') || self.startsWith('--host.') ||
                          self.startsWith('--host=') || self.startsWith('--p.') || self.startsWith('--p=') || self.startsWith('--po.')
                          || self.startsWith('--po=') || self.startsWith('--por.') || self.startsWith('--por=')
                          || self.startsWith('--port.') || self.startsWith('--port=')))
                      - message: 'vLLM''s --tensor-parallel* cannot be set here: set prefill.tensorParallel and
                          decode.tensorParallel (--prefill-tp, --decode-tp) instead'
                        rule: type(self) in [int] || !((self.startsWith('--t') || self.startsWith('-t') || self.startsWith('-t.')
                          || self.startsWith('-t=') || self.startsWith('-tp')) && (self in ['--t', '--te', '--ten',
                          '--tens', '--tenso', '--tensor', '--tensor-', '--tensor-p', '--tensor-pa', '--tensor-par',
                          '--tensor-para', '--tensor-paral', '--tensor-parall', '--tensor-paralle', '--tensor_',
                          '--tensor_p', '--tensor_pa', '--tensor_par', '--tensor_para', '--tensor_paral', '--tensor_parall',
                          '--tensor_paralle', '-t', '-tp'] || self.startsWith('--t.') || self.startsWith('--t=')
                          || self.startsWith('--te.') || self.startsWith('--te=') || self.startsWith('--ten.') ||
                          self.startsWith('--ten=') || self.startsWith('--tens.') || self.startsWith('--tens=')
                          || self.startsWith('--tenso.') || self.startsWith('--tenso=') || self.startsWith('--tensor-.')
                          || self.startsWith('--tensor-=') || self.startsWith('--tensor-p.') || self.startsWith('--tensor-p=')
                          || self.startsWith('--tensor-pa.') || self.startsWith('--tensor-pa=') || self.startsWith('--tensor-par.')
                          || self.startsWith('--tensor-par=') || self.startsWith('--tensor-para.') || self.startsWith('--tensor-para=')
                          || self.startsWith('--tensor-paral.') || self.startsWith('--tensor-paral=') || self.startsWith('--tensor-parall.')
                          || self.startsWith('--tensor-parall=') || self.startsWith('--tensor-paralle.') || self.startsWith('--tensor-paralle=')
                          || self.startsWith('--tensor-parallel') || self.startsWith('--tensor.') || self.startsWith('--tensor=')
                          || self.startsWith('--tensor_.') || self.startsWith('--tensor_=') || self.startsWith('--tensor_p.')
                          || self.startsWith('--tensor_p=') || self.startsWith('--tensor_pa.') || self.startsWith('--tensor_pa=')
                          || self.startsWith('--tensor_par.') || self.startsWith('--tensor_par=') || self.startsWith('--tensor_para.')
                          || self.startsWith('--tensor_para=') || self.startsWith('--tensor_paral.') || self.startsWith('--tensor_paral=')
                          || self.startsWith('--tensor_parall.') || self.startsWith('--tensor_parall=') || self.startsWith('--tensor_paralle.')
                          || self.startsWith('--tensor_paralle=') || self.startsWith('--tensor_parallel') || self.startsWith('-t.')
                          || self.startsWith('-t=') || self.startsWith('-tp.') || self.startsWith('-tp=')))
                      - message: 'vLLM''s --data-parallel* cannot be set here: set prefill.dataParallel and decode.dataParallel
                          instead, from which kvbaton derives the rest'
                        rule: type(self) in [int] || !((self.startsWith('--d') || self.startsWith('--n') || self.startsWith('-dp'))
                          && (self in ['--d', '--da', '--dat', '--data', '--data-', '--data-p', '--data-pa', '--data-par',
                          '--data-para', '--data-paral', '--data-parall', '--data-paralle', '--data_', '--data_p',
                          '--data_pa', '--data_par', '--data_para', '--data_paral', '--data_parall', '--data_paralle',
                          '--n', '--no', '--no-', '--no-d', '--no-da', '--no-dat', '--no_', '--no_d', '--no_da',
                          '--no_dat'] || self.startsWith('--d.') || self.startsWith('--d=') || self.startsWith('--da.')
                          || self.startsWith('--da=') || self.startsWith('--dat.') || self.startsWith('--dat=')
                          || self.startsWith('--data-.') || self.startsWith('--data-=') || self.startsWith('--data-p.')
                          || self.startsWith('--data-p=') || self.startsWith('--data-pa.') || self.startsWith('--data-pa=')
                          || self.startsWith('--data-par.') || self.startsWith('--data-par=') || self.startsWith('--data-para.')
                          || self.startsWith('--data-para=') || self.startsWith('--data-paral.') || self.startsWith('--data-paral=')
                          || self.startsWith('--data-parall.') || self.startsWith('--data-parall=') || self.startsWith('--data-paralle.')
                          || self.startsWith('--data-paralle=') || self.startsWith('--data-parallel') || self.startsWith('--data.')
                          || self.startsWith('--data=') || self.startsWith('--data_.') || self.startsWith('--data_=')
                          || self.startsWith('--data_p.') || self.startsWith('--data_p=') || self.startsWith('--data_pa.')
                          || self.startsWith('--data_pa=') || self.startsWith('--data_par.') || self.startsWith('--data_par=')
                          || self.startsWith('--data_para.') || self.startsWith('--data_para=') || self.startsWith('--data_paral.')
                          || self.startsWith('--data_paral=') || self.startsWith('--data_parall.') || self.startsWith('--data_parall=')
                          || self.startsWith('--data_paralle.') || self.startsWith('--data_paralle=') || self.startsWith('--data_parallel')
                          || self.startsWith('--n.') || self.startsWith('--n=') || self.startsWith('--no-.') ||
                          self.startsWith('--no-=') || self.startsWith('--no-d.') || self.startsWith('--no-d=')
                          || self.startsWith('--no-da.') || self.startsWith('--no-da=') || self.startsWith('--no-dat.')
                          || self.startsWith('--no-dat=') || self.startsWith('--no-data') || self.startsWith('--no.')
                          || self.startsWith('--no=') || self.startsWith('--no_.') || self.startsWith('--no_=')
                          || self.startsWith('--no_d.') || self.startsWith('--no_d=') || self.startsWith('--no_da.')
                          || self.startsWith('--no_da=') || self.startsWith('--no_dat.') || self.startsWith('--no_dat=')
                          || self.startsWith('--no_data') || self.startsWith('-dp')))
                      - message: 'vLLM''s --nnodes or --node-rank or --master* cannot be set here: set prefill.nodes
                          and decode.nodes instead, from which kvbaton derives ranks and addresses'
                        rule: type(self) in [int] || !((self.startsWith('--m') || self.startsWith('--n') || self.startsWith('-n')
                          || self.startsWith('-r')) && (self in ['--m', '--ma', '--mas', '--mast', '--maste', '--n',
                          '--nn', '--nno', '--nnod', '--nnode', '--nnodes', '--no', '--nod', '--node', '--node-',
                          '--node-r', '--node-ra', '--node-ran', '--node-rank', '--node_', '--node_r', '--node_ra',
                          '--node_ran', '--node_rank'] || self.startsWith('--m.') || self.startsWith('--m=') ||
                          self.startsWith('--ma.') || self.startsWith('--ma=') || self.startsWith('--mas.') || self.startsWith('--mas=')
                          || self.startsWith('--mast.') || self.startsWith('--mast=') || self.startsWith('--maste.')
                          || self.startsWith('--maste=') || self.startsWith('--master') || self.startsWith('--n.')
                          || self.startsWith('--n=') || self.startsWith('--nn.') || self.startsWith('--nn=') ||
                          self.startsWith('--nno.') || self.startsWith('--nno=') || self.startsWith('--nnod.') ||
                          self.startsWith('--nnod=') || self.startsWith('--nnode.') || self.startsWith('--nnode=')
                          || self.startsWith('--nnodes.') || self.startsWith('--nnodes=') || self.startsWith('--no.')
                          || self.startsWith('--no=') || self.startsWith('--nod.') || self.startsWith('--nod=')
                          || self.startsWith('--node-.') || self.startsWith('--node-=') || self.startsWith('--node-r.')
                          || self.startsWith('--node-r=') || self.startsWith('--node-ra.') || self.startsWith('--node-ra=')
                          || self.startsWith('--node-ran.') || self.startsWith('--node-ran=') || self.startsWith('--node-rank.')
                          || self.startsWith('--node-rank=') || self.startsWith('--node.') || self.startsWith('--node=')
                          || self.startsWith('--node_.') || self.startsWith('--node_=') || self.startsWith('--node_r.')
                          || self.startsWith('--node_r=') || self.startsWith('--node_ra.') || self.startsWith('--node_ra=')
                          || self.startsWith('--node_ran.') || self.startsWith('--node_ran=') || self.startsWith('--node_rank.')
                          || self.startsWith('--node_rank=') || self.startsWith('-n') || self.startsWith('-r')))
                      - message: 'vLLM''s --pipeline* cannot be set here: set prefill.pipelineParallel and decode.pipelineParallel
                          (--prefill-pp, --decode-pp) instead'
                        rule: type(self) in [int] || !((self.startsWith('--p') || self.startsWith('-pp')) && (self
                          in ['--p', '--pi', '--pip', '--pipe', '--pipel', '--pipeli', '--pipelin', '-pp'] || self.startsWith('--p.')
                          || self.startsWith('--p=') || self.startsWith('--pi.') || self.startsWith('--pi=') ||
                          self.startsWith('--pip.') || self.startsWith('--pip=') || self.startsWith('--pipe.') ||
                          self.startsWith('--pipe=') || self.startsWith('--pipel.') || self.startsWith('--pipel=')
                          || self.startsWith('--pipeli.') || self.startsWith('--pipeli=') || self.startsWith('--pipelin.')
                          || self.startsWith('--pipelin=') || self.startsWith('--pipeline') || self.startsWith('-pp.')
                          || self.startsWith('-pp=')))
                      - message: 'vLLM''s --kv-transfer* cannot be set here: set kvTransfer instead'
                        rule: type(self) in [int] || !((self.startsWith('--k')) && (self in ['--k', '--kv', '--kv-',
                          '--kv-t', '--kv-tr', '--kv-tra', '--kv-tran', '--kv-trans', '--kv-transf', '--kv-transfe',
                          '--kv_', '--kv_t', '--kv_tr', '--kv_tra', '--kv_tran', '--kv_trans', '--kv_transf', '--kv_transfe']
                          || self.startsWith('--k.') || self.startsWith('--k=') || self.startsWith('--kv-.') ||
                          self.startsWith('--kv-=') || self.startsWith('--kv-t.') || self.startsWith('--kv-t=')
                          || self.startsWith('--kv-tr.') || self.startsWith('--kv-tr=') || self.startsWith('--kv-tra.')
                          || self.startsWith('--kv-tra=') || self.startsWith('--kv-tran.') || self.startsWith('--kv-tran=')
                          || self.startsWith('--kv-trans.') || self.startsWith('--kv-trans=') || self.startsWith('--kv-transf.')
                          || self.startsWith('--kv-transf=') || self.startsWith('--kv-transfe.') || self.startsWith('--kv-transfe=')
                          || self.startsWith('--kv-transfer') || self.startsWith('--kv.') || self.startsWith('--kv=')
                          || self.startsWith('--kv_.') || self.startsWith('--kv_=') || self.startsWith('--kv_t.')
                          || self.startsWith('--kv_t=') || self.startsWith('--kv_tr.') || self.startsWith('--kv_tr=')
                          || self.startsWith('--kv_tra.') || self.startsWith('--kv_tra=') || self.startsWith('--kv_tran.')
                          || self.startsWith('--kv_tran=') || self.startsWith('--kv_trans.') || self.startsWith('--kv_trans=')
                          || self.startsWith('--kv_transf.') || self.startsWith('--kv_transf=') || self.startsWith('--kv_transfe.')
                          || self.startsWith('--kv_transfe=') || self.startsWith('--kv_transfer')))
                      - message: 'vLLM''s --kv-events* cannot be set here: remove it'
                        rule: type(self) in [int] || !((self.startsWith('--k')) && (self in ['--k', '--kv', '--kv-',
                          '--kv-e', '--kv-ev', '--kv-eve', '--kv-even', '--kv-event', '--kv_', '--kv_e', '--kv_ev',
                          '--kv_eve', '--kv_even', '--kv_event'] || self.startsWith('--k.') || self.startsWith('--k=')
                          || self.startsWith('--kv-.') || self.startsWith('--kv-=') || self.startsWith('--kv-e.')
                          || self.startsWith('--kv-e=') || self.startsWith('--kv-ev.') || self.startsWith('--kv-ev=')
                          || self.startsWith('--kv-eve.') || self.startsWith('--kv-eve=') || self.startsWith('--kv-even.')
                          || self.startsWith('--kv-even=') || self.startsWith('--kv-event.') || self.startsWith('--kv-event=')
                          || self.startsWith('--kv-events') || self.startsWith('--kv.') || self.startsWith('--kv=')
                          || self.startsWith('--kv_.') || self.startsWith('--kv_=') || self.startsWith('--kv_e.')
                          || self.startsWith('--kv_e=') || self.startsWith('--kv_ev.') || self.startsWith('--kv_ev=')
                          || self.startsWith('--kv_eve.') || self.startsWith('--kv_eve=') || self.startsWith('--kv_even.')
                          || self.startsWith('--kv_even=') || self.startsWith('--kv_event.') || self.startsWith('--kv_event=')
                          || self.startsWith('--kv_events')))
                      - message: 'vLLM''s --api-key cannot be set here: it would lock the router out, so set apiKeySecret,
                          or give --api-key to `kvbaton serve` or `kvbaton router`'
                        rule: type(self) in [int] || !((self.startsWith('--a')) && (self in ['--a', '--ap', '--api',
                          '--api-', '--api-k', '--api-ke', '--api-key', '--api_', '--api_k', '--api_ke', '--api_key']
                          || self.startsWith('--a.') || self.startsWith('--a=') || self.startsWith('--ap.') || self.startsWith('--ap=')
                          || self.startsWith('--api-.') || self.startsWith('--api-=') || self.startsWith('--api-k.')
                          || self.startsWith('--api-k=') || self.startsWith('--api-ke.') || self.startsWith('--api-ke=')
                          || self.startsWith('--api-key.') || self.startsWith('--api-key=') || self.startsWith('--api.')
                          || self.startsWith('--api=') || self.startsWith('--api_.') || self.startsWith('--api_=')
                          || self.startsWith('--api_k.') || self.startsWith('--api_k=') || self.startsWith('--api_ke.')
                          || self.startsWith('--api_ke=') || self.startsWith('--api_key.') || self.startsWith('--api_key=')))
                      - message: 'vLLM''s --uds or --grpc or --headless cannot be set here: the router reaches its
                          workers by plain HTTP, so remove it'
                        rule: type(self) in [int] || !((self.startsWith('--g') || self.startsWith('--h') || self.startsWith('--u'))
                          && (self in ['--g', '--gr', '--grp', '--grpc', '--h', '--he', '--hea', '--head', '--headl',
                          '--headle', '--headles', '--headless', '--u', '--ud', '--uds'] || self.startsWith('--g.')
                          || self.startsWith('--g=') || self.startsWith('--gr.') || self.startsWith('--gr=') ||
                          self.startsWith('--grp.') || self.startsWith('--grp=') || self.startsWith('--grpc.') ||
                          self.startsWith('--grpc=') || self.startsWith('--h.') || self.startsWith('--h=') || self.startsWith('--he.')
                          || self.startsWith('--he=') || self.startsWith('--hea.') || self.startsWith('--hea=')
                          || self.startsWith('--head.') || self.startsWith('--head=') || self.startsWith('--headl.')
                          || self.startsWith('--headl=') || self.startsWith('--headle.') || self.startsWith('--headle=')
                          || self.startsWith('--headles.') || self.startsWith('--headles=') || self.startsWith('--headless.')
                          || self.startsWith('--headless=') || self.startsWith('--u.') || self.startsWith('--u=')
                          || self.startsWith('--ud.') || self.startsWith('--ud=') || self.startsWith('--uds.') ||
                          self.startsWith('--uds=')))
                      - message: 'vLLM''s --ssl-certfile or --ssl-keyfile cannot be set here: the router reaches
                          its workers by plain HTTP, so end TLS in a proxy in front of the router'
                        rule: type(self) in [int] || !((self.startsWith('--s')) && (self in ['--s', '--ss', '--ssl',
                          '--ssl-', '--ssl-c', '--ssl-ce', '--ssl-cer', '--ssl-cert', '--ssl-certf', '--ssl-certfi',
                          '--ssl-certfil', '--ssl-certfile', '--ssl-k', '--ssl-ke', '--ssl-key', '--ssl-keyf', '--ssl-keyfi',
                          '--ssl-keyfil', '--ssl-keyfile', '--ssl_', '--ssl_c', '--ssl_ce', '--ssl_cer', '--ssl_cert',
                          '--ssl_certf', '--ssl_certfi', '--ssl_certfil', '--ssl_certfile', '--ssl_k', '--ssl_ke',
                          '--ssl_key', '--ssl_keyf', '--ssl_keyfi', '--ssl_keyfil', '--ssl_keyfile'] || self.startsWith('--s.')
                          || self.startsWith('--s=') || self.startsWith('--ss.') || self.startsWith('--ss=') ||
                          self.startsWith('--ssl-.') || self.startsWith('--ssl-=') || self.startsWith('--ssl-c.')
                          || self.startsWith('--ssl-c=') || self.startsWith('--ssl-ce.') || self.startsWith('--ssl-ce=')
                          || self.startsWith('--ssl-cer.') || self.startsWith('--ssl-cer=') || self.startsWith('--ssl-cert.')
                          || self.startsWith('--ssl-cert=') || self.startsWith('--ssl-certf.') || self.startsWith('--ssl-certf=')
                          || self.startsWith('--ssl-certfi.') || self.startsWith('--ssl-certfi=') || self.startsWith('--ssl-certfil.')
                          || self.startsWith('--ssl-certfil=') || self.startsWith('--ssl-certfile.') || self.startsWith('--ssl-certfile=')
                          || self.startsWith('--ssl-k.') || self.startsWith('--ssl-k=') || self.startsWith('--ssl-ke.')
                          || self.startsWith('--ssl-ke=') || self.startsWith('--ssl-key.') || self.startsWith('--ssl-key=')
                          || self.startsWith('--ssl-keyf.') || self.startsWith('--ssl-keyf=') || self.startsWith('--ssl-keyfi.')
                          || self.startsWith('--ssl-keyfi=') || self.startsWith('--ssl-keyfil.') || self.startsWith('--ssl-keyfil=')
                          || self.startsWith('--ssl-keyfile.') || self.startsWith('--ssl-keyfile=') || self.startsWith('--ssl.')
                          || self.startsWith('--ssl=') || self.startsWith('--ssl_.') || self.startsWith('--ssl_=')
                          || self.startsWith('--ssl_c.') || self.startsWith('--ssl_c=') || self.startsWith('--ssl_ce.')
                          || self.startsWith('--ssl_ce=') || self.startsWith('--ssl_cer.') || self.startsWith('--ssl_cer=')
                          || self.startsWith('--ssl_cert.') || self.startsWith('--ssl_cert=') || self.startsWith('--ssl_certf.')
                          || self.startsWith('--ssl_certf=') || self.startsWith('--ssl_certfi.') || self.startsWith('--ssl_certfi=')
                          || self.startsWith('--ssl_certfil.') || self.startsWith('--ssl_certfil=') || self.startsWith('--ssl_certfile.')
                          || self.startsWith('--ssl_certfile=') || self.startsWith('--ssl_k.') || self.startsWith('--ssl_k=')
                          || self.startsWith('--ssl_ke.') || self.startsWith('--ssl_ke=') || self.startsWith('--ssl_key.')
                          || self.startsWith('--ssl_key=') || self.startsWith('--ssl_keyf.') || self.startsWith('--ssl_keyf=')
                          || self.startsWith('--ssl_keyfi.') || self.startsWith('--ssl_keyfi=') || self.startsWith('--ssl_keyfil.')
                          || self.startsWith('--ssl_keyfil=') || self.startsWith('--ssl_keyfile.') || self.startsWith('--ssl_keyfile=')))
                      - message: 'vLLM''s --config cannot be set here: list that file''s flags in engineArgs, or
                          after the `--`'
                        rule: type(self) in [int] || !((self.startsWith('--c')) && (self in ['--c', '--co', '--con',
                          '--conf', '--confi', '--config'] || self.startsWith('--c.') || self.startsWith('--c=')
                          || self.startsWith('--co.') || self.startsWith('--co=') || self.startsWith('--con.') ||
                          self.startsWith('--con=') || self.startsWith('--conf.') || self.startsWith('--conf=')
                          || self.startsWith('--confi.') || self.startsWith('--confi=') || self.startsWith('--config.')
                          || self.startsWith('--config=')))
                      - message: cannot be passed to vLLM; remove it
                        rule: self != '--'
                      anyOf:
                      - type: integer
                      - type: string
                    maxItems: 512
                    x-kubernetes-validations: &id003
                    - message: the first item follows no flag; start with a vLLM flag, such as --max-model-len
                      rule: size(self) == 0 || (type(self[0]) in [string] && self[0].startsWith('-'))
                  extraConnectors:
                    description: vLLM connectors, such as a KV pool, to run after the hand-over's.
                    type: array
                    items:
                      type: object
                      required:
                      - name
                      properties:
                        name:
                          description: vLLM's kv_connector, such as AscendStoreConnector.
                          type: string
                          maxLength: 256
                          x-kubernetes-validations: &id001
                          - message: is no Python name; check its spelling
                            rule: self.matches(r'^([A-Za-z_][A-Za-z0-9_.]*)$')
                        module:
                          description: Its kv_connector_module_path, if the engine does not know it by name.
                          type: string
                          maxLength: 256
                          x-kubernetes-validations: *id001
                        kvRole:
                          description: Left out, kv_producer on prefill and kv_consumer on decode.
                          type: string
                          enum:
                          - kv_producer
                          - kv_consumer
                          - kv_both
                        config:
                          description: Its kv_connector_extra_config.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                    maxItems: 8
                  env:
                    description: Variables that override the shared ones.
                    type: array
                    items:
                      type: object
                      required:
                      - name
                      x-kubernetes-validations: &id004
                      - message: set value or valueFrom, not both
                        rule: '!has(self.value) || !has(self.valueFrom)'
                      properties:
                        name:
                          description: Its name.
                          type: string
                          maxLength: 253
                          x-kubernetes-validations: &id005
                          - message: is no variable's name; use letters, digits, _, - and ., and start with no digit
                            rule: self.matches(r'^([-._a-zA-Z][-._a-zA-Z0-9]*)$')
                          - message: is set by kvbaton itself; remove it
                            rule: '!(self in [''KVBATON_SECRET'', ''KVBATON_POD_IP'', ''KVBATON_NODE_RANK''])'
                        value:
                          description: Its value.
                          maxLength: 100000
                          pattern: ^(?P<text_without_NUL>[^\x00]*)$
                          x-kubernetes-int-or-string: true
                          anyOf:
                          - type: integer
                          - type: string
                        valueFrom:
                          description: Where its value comes from, as in a pod.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                    maxItems: 256
                    x-kubernetes-list-map-keys:
                    - name
                    x-kubernetes-list-type: map
                  resources:
                    description: Amounts that override the shared ones.
                    type: object
                    properties:
                      requests:
                        description: What each pod is guaranteed.
                        type: object
                        maxProperties: 64
                        additionalProperties:
                          maxLength: 32
                          minimum: 0
                          pattern: ^(?P<an_amount_such_as_2_or_500m_or_16Gi>([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?)$
                          x-kubernetes-int-or-string: true
                          anyOf:
                          - type: integer
                          - type: string
                      limits:
                        description: What each pod may use at most.
                        type: object
                        maxProperties: 64
                        additionalProperties:
                          maxLength: 32
                          minimum: 0
                          pattern: ^(?P<an_amount_such_as_2_or_500m_or_16Gi>([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?)$
                          x-kubernetes-int-or-string: true
                          anyOf:
                          - type: integer
                          - type: string
                  image:
                    description: Overrides the shared image.
                    type: string
                    maxLength: 1024
                    x-kubernetes-validations: &id006
                    - message: names no image; give one such as example.com/vllm:1.0
                      rule: self.matches(r'^([!-~]+)$')
                  podTemplate:
                    description: A pod's metadata and spec, laid over this role's pods, for all that has no field
                      here. Maps merge, lists of named items merge by name, and other values replace. The container
                      is named engine.
                    type: object
                    maxProperties: 64
                    x-kubernetes-validations: &id007
                    - message: may hold only metadata and spec; a pod's own fields, such as nodeSelector, go under
                        spec
                      rule: self.all(part, part in ['metadata', 'spec'])
                    additionalProperties:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                  strategy:
                    description: Recreate stops old engines first, even the last, and goes back if the new ones
                      fail.
                    type: string
                    enum:
                    - RollingUpdate
                    - Recreate
                    default: RollingUpdate
                  maxSurge:
                    description: Engines beyond replicas during a rollout.
                    type: integer
                    maximum: 1024
                    minimum: 0
                    default: 1
                  maxUnavailable:
                    description: Engines that a rollout may take out of service at once.
                    type: integer
                    maximum: 1024
                    minimum: 0
                    default: 0
              decode:
                description: The engines that generate tokens.
                type: object
                x-kubernetes-validations:
                - message: dataParallel must be a multiple of nodes, or nodes a multiple of dataParallel
                  rule: self.nodes < 1 || self.dataParallel < 1 || self.dataParallel % self.nodes == 0 || self.nodes
                    % self.dataParallel == 0
                - message: tensorParallel x pipelineParallel x dataParallel must be a multiple of nodes
                  rule: self.nodes < 1 || self.tensorParallel * self.pipelineParallel * self.dataParallel % self.nodes
                    == 0
                - message: maxSurge and maxUnavailable cannot both be 0, unless strategy is Recreate
                  rule: self.strategy == 'Recreate' || self.maxSurge != 0 || self.maxUnavailable != 0
                - message: kvScales needs kvCache c8
                  rule: '!has(self.kvScales) || self.kvCache == ''c8'''
                default:
                  replicas: 1
                  tensorParallel: 1
                  pipelineParallel: 1
                  dataParallel: 1
                  expertParallel: false
                  nodes: 1
                  executor: native
                  strategy: RollingUpdate
                  maxSurge: 1
                  maxUnavailable: 0
                  kvCache: auto
                properties:
                  replicas:
                    description: How many engines. Under autoscaling, only how many to start with.
                    type: integer
                    maximum: 1024
                    minimum: 1
                    default: 1
                  tensorParallel:
                    description: Ranks that share each layer.
                    type: integer
                    maximum: 1024
                    minimum: 1
                    default: 1
                  pipelineParallel:
                    description: Stages that share out the layers, each with that many ranks.
                    type: integer
                    maximum: 128
                    minimum: 1
                    default: 1
                  dataParallel:
                    description: Copies of those ranks in each engine, each with its own cache.
                    type: integer
                    maximum: 1024
                    minimum: 1
                    default: 1
                  expertParallel:
                    description: Whether an MoE model's experts are spread over all of an engine's ranks.
                    type: boolean
                    default: false
                  nodes:
                    description: Pods in each engine. They share its ranks equally.
                    type: integer
                    maximum: 128
                    minimum: 1
                    default: 1
                  executor:
                    description: 'What starts the ranks: vLLM''s own launch, or a Ray cluster per engine.'
                    type: string
                    enum:
                    - native
                    - ray
                    default: native
                  engineArgs:
                    description: vLLM flags that override the shared ones. JSON values merge.
                    type: array
                    items:
                      maxLength: 100000
                      pattern: ^(?P<a_flag_and_its_value_as_two_items>-?|-?[^-\x00][^\x00]*|--[^= \x00]*(=[^\x00]*)?)$
                      x-kubernetes-int-or-string: true
                      x-kubernetes-validations: *id002
                      anyOf:
                      - type: integer
                      - type: string
                    maxItems: 512
                    x-kubernetes-validations: *id003
                  extraConnectors:
                    description: vLLM connectors, such as a KV pool, to run after the hand-over's.
                    type: array
                    items:
                      type: object
                      required:
                      - name
                      properties:
                        name:
                          description: vLLM's kv_connector, such as AscendStoreConnector.
                          type: string
                          maxLength: 256
                          x-kubernetes-validations: *id001
                        module:
                          description: Its kv_connector_module_path, if the engine does not know it by name.
                          type: string
                          maxLength: 256
                          x-kubernetes-validations: *id001
                        kvRole:
                          description: Left out, kv_producer on prefill and kv_consumer on decode.
                          type: string
                          enum:
                          - kv_producer
                          - kv_consumer
                          - kv_both
                        config:
                          description: Its kv_connector_extra_config.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                    maxItems: 8
                  env:
                    description: Variables that override the shared ones.
                    type: array
                    items:
                      type: object
                      required:
                      - name
                      x-kubernetes-validations: *id004
                      properties:
                        name:
                          description: Its name.
                          type: string
                          maxLength: 253
                          x-kubernetes-validations: *id005
                        value:
                          description: Its value.
                          maxLength: 100000
                          pattern: ^(?P<text_without_NUL>[^\x00]*)$
                          x-kubernetes-int-or-string: true
                          anyOf:
                          - type: integer
                          - type: string
                        valueFrom:
                          description: Where its value comes from, as in a pod.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                    maxItems: 256
                    x-kubernetes-list-map-keys:
                    - name
                    x-kubernetes-list-type: map
                  resources:
                    description: Amounts that override the shared ones.
                    type: object
                    properties:
                      requests:
                        description: What each pod is guaranteed.
                        type: object
                        maxProperties: 64
                        additionalProperties:
                          maxLength: 32
                          minimum: 0
                          pattern: ^(?P<an_amount_such_as_2_or_500m_or_16Gi>([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?)$
                          x-kubernetes-int-or-string: true
                          anyOf:
                          - type: integer
                          - type: string
                      limits:
                        description: What each pod may use at most.
                        type: object
                        maxProperties: 64
                        additionalProperties:
                          maxLength: 32
                          minimum: 0
                          pattern: ^(?P<an_amount_such_as_2_or_500m_or_16Gi>([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?)$
                          x-kubernetes-int-or-string: true
                          anyOf:
                          - type: integer
                          - type: string
                  image:
                    description: Overrides the shared image.
                    type: string
                    maxLength: 1024
                    x-kubernetes-validations: *id006
                  podTemplate:
                    description: A pod's metadata and spec, laid over this role's pods, for all that has no field
                      here. Maps merge, lists of named items merge by name, and other values replace. The container
                      is named engine.
                    type: object
                    maxProperties: 64
                    x-kubernetes-validations: *id007
                    additionalProperties:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                  strategy:
                    description: Recreate stops old engines first, even the last, and goes back if the new ones
                      fail.
                    type: string
                    enum:
                    - RollingUpdate
                    - Recreate
                    default: RollingUpdate
                  maxSurge:
                    description: Engines beyond replicas during a rollout.
                    type: integer
                    maximum: 1024
                    minimum: 0
                    default: 1
                  maxUnavailable:
                    description: Engines that a rollout may take out of service at once.
                    type: integer
                    maximum: 1024
                    minimum: 0
                    default: 0
                  kvCache:
                    description: 'How decode stores its cache: as the checkpoint asks, or as int8 under static scales.'
                    type: string
                    enum:
                    - auto
                    - c8
                    default: auto
                  kvScales:
                    description: The scales for c8. Left out, the checkpoint's own.
                    type: object
                    required:
                    - path
                    x-kubernetes-validations: &id013
                    - message: set persistentVolumeClaim or hostPath, not both
                      rule: '!has(self.persistentVolumeClaim) || !has(self.hostPath)'
                    - message: within persistentVolumeClaim or hostPath, path must be a relative path without `..`
                      rule: '!has(self.persistentVolumeClaim) && !has(self.hostPath) || !self.path.startsWith(''/'')
                        && !(''/'' + self.path + ''/'').contains(''/../'')'
                    properties:
                      persistentVolumeClaim:
                        description: A claim that holds the file. It is mounted read-only.
                        type: string
                        maxLength: 253
                        x-kubernetes-validations: &id010
                        - message: is no Kubernetes name; use small letters and digits, with - or . between them
                          rule: self.matches(r'^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*)$')
                      hostPath:
                        description: A folder on every node that holds the file. It is mounted read-only.
                        type: string
                        maxLength: 4096
                        x-kubernetes-validations: &id011
                        - message: must start with /
                          rule: self.matches(r'^(/[^\x00]*)$')
                      path:
                        description: 'The file that `kvbaton calibrate` wrote: within the claim or the host path,
                          or with neither, as the engine sees it.'
                        type: string
                        maxLength: 4096
                        x-kubernetes-validations:
                        - message: names no file
                          rule: self.matches(r'^([^\x00]+)$')
              kvTransfer:
                description: The hand-over between the two.
                type: object
                default:
                  connector: kvbaton
                  codec: c8
                  transport: auto
                properties:
                  connector:
                    description: Whose code moves the cache. upstream is the engine's own, which ignores codec.
                    type: string
                    enum:
                    - kvbaton
                    - upstream
                    default: kvbaton
                  codec:
                    description: 'How the cache travels: as int8, or bit for bit. auto is bit for bit over any link
                      on which int8 would save no time.'
                    type: string
                    enum:
                    - c8
                    - none
                    - auto
                    default: c8
                  transport:
                    description: What Mooncake carries it over.
                    type: string
                    enum:
                    - auto
                    - tcp
                    - rdma
                    default: auto
              router:
                description: The OpenAI-compatible front door.
                type: object
                default:
                  split: always
                  maxQueue: 128
                  replicas: 1
                  serviceType: ClusterIP
                properties:
                  split:
                    description: Whether requests go through a prefill engine. auto chooses for each, by measured
                      speeds and load.
                    type: string
                    enum:
                    - always
                    - never
                    - auto
                    default: always
                  maxQueue:
                    description: Requests that may wait in each router for room on decode. Any more get a 429.
                    type: integer
                    maximum: 65536
                    minimum: 0
                    default: 128
                  replicas:
                    description: How many router pods.
                    type: integer
                    maximum: 64
                    minimum: 1
                    default: 1
                  serviceType:
                    description: The type of the Service in front of them.
                    type: string
                    enum:
                    - ClusterIP
                    - NodePort
                    - LoadBalancer
                    default: ClusterIP
                  resources:
                    description: CPU and memory for each router pod.
                    type: object
                    properties:
                      requests:
                        description: What each pod is guaranteed.
                        type: object
                        maxProperties: 64
                        additionalProperties:
                          maxLength: 32
                          minimum: 0
                          pattern: ^(?P<an_amount_such_as_2_or_500m_or_16Gi>([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?)$
                          x-kubernetes-int-or-string: true
                          anyOf:
                          - type: integer
                          - type: string
                      limits:
                        description: What each pod may use at most.
                        type: object
                        maxProperties: 64
                        additionalProperties:
                          maxLength: 32
                          minimum: 0
                          pattern: ^(?P<an_amount_such_as_2_or_500m_or_16Gi>([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?)$
                          x-kubernetes-int-or-string: true
                          anyOf:
                          - type: integer
                          - type: string
                  podTemplate:
                    description: A pod's metadata and spec, laid over the router's pods, for all that has no field
                      here. Maps merge, lists of named items merge by name, and other values replace. The container
                      is named router.
                    type: object
                    maxProperties: 64
                    x-kubernetes-validations: *id007
                    additionalProperties:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
              autoscaling:
                description: Lets the operator choose how many engines each role has. Left out, replicas says.
                type: object
                required:
                - firstToken
                - tokenGap
                x-kubernetes-validations:
                - message: give prefill or decode a maxReplicas, or remove autoscaling
                  rule: has(self.prefill) || has(self.decode)
                properties:
                  prefill:
                    description: Left out, prefill keeps to its replicas.
                    type: object
                    required:
                    - maxReplicas
                    x-kubernetes-validations: &id008
                    - message: minReplicas cannot be above maxReplicas
                      rule: self.minReplicas <= self.maxReplicas
                    properties:
                      minReplicas:
                        description: The fewest engines.
                        type: integer
                        maximum: 1024
                        minimum: 1
                        default: 1
                      maxReplicas:
                        description: The most engines.
                        type: integer
                        maximum: 1024
                        minimum: 1
                  decode:
                    description: Left out, decode keeps to its replicas.
                    type: object
                    required:
                    - maxReplicas
                    x-kubernetes-validations: *id008
                    properties:
                      minReplicas:
                        description: The fewest engines.
                        type: integer
                        maximum: 1024
                        minimum: 1
                        default: 1
                      maxReplicas:
                        description: The most engines.
                        type: integer
                        maximum: 1024
                        minimum: 1
                  firstToken:
                    description: The longest wait for an answer's first token, such as 2s.
                    type: string
                    maxLength: 16
                    x-kubernetes-validations: &id009
                    - message: is no duration; write one with its unit, such as 50ms, 1.5s or 2m
                      rule: self.matches(r'^(([0-9]+(?:\.[0-9]+)?)(ms|s|m))$')
                    - message: must be more than 0
                      rule: '!self.matches(''^[0.]+[ms]+$'')'
                  tokenGap:
                    description: The longest that an answer may take for each token, on average, such as 50ms.
                    type: string
                    maxLength: 16
                    x-kubernetes-validations: *id009
                  maxDevices:
                    description: The most devices that both roles' engines may take together, at one for each rank.
                      A rollout's surge comes on top.
                    type: integer
                    maximum: 1000000
                    minimum: 1
                  scaleDownSeconds:
                    description: How long fewer engines must have been enough before one is stopped. Left out, several
                      times what an engine takes to start.
                    type: integer
                    maximum: 86400
                    minimum: 10
              tracing:
                description: Where the router and the engines send OpenTelemetry traces.
                type: object
                required:
                - endpoint
                properties:
                  endpoint:
                    description: An OTLP receiver's URL. Over HTTP, /v1/traces is added unless it is there.
                    type: string
                    maxLength: 1024
                    x-kubernetes-validations:
                    - message: is no URL of an OTLP receiver; give one such as http://collector.monitoring:4318
                      rule: self.matches(r'^(https?://([-._a-zA-Z0-9]+|\[[0-9a-fA-F:]+\])(:([0-5]?[0-9]{1,4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5]))?(/[!-~]*)?)$')
                  protocol:
                    description: Left out, grpc on port 4317 and http/protobuf on any other.
                    type: string
                    enum:
                    - grpc
                    - http/protobuf
                  samplePercent:
                    description: The share of requests to trace, of those whose client sent no traceparent.
                    type: integer
                    maximum: 100
                    minimum: 0
                    default: 100
              logFormat:
                description: How the router and the engines log. json is one object a line.
                type: string
                enum:
                - text
                - json
                default: text
              deterministic:
                description: Whether a request's numbers are kept independent of all other requests, at some cost
                  in speed. It needs attention backends that declare batch invariance, which a CPU has not.
                type: boolean
                default: false
              engineArgs:
                description: vLLM flags for both roles.
                type: array
                items:
                  maxLength: 100000
                  pattern: ^(?P<a_flag_and_its_value_as_two_items>-?|-?[^-\x00][^\x00]*|--[^= \x00]*(=[^\x00]*)?)$
                  x-kubernetes-int-or-string: true
                  x-kubernetes-validations: *id002
                  anyOf:
                  - type: integer
                  - type: string
                maxItems: 512
                x-kubernetes-validations: *id003
              env:
                description: Environment variables for both roles.
                type: array
                items:
                  type: object
                  required:
                  - name
                  x-kubernetes-validations: *id004
                  properties:
                    name:
                      description: Its name.
                      type: string
                      maxLength: 253
                      x-kubernetes-validations: *id005
                    value:
                      description: Its value.
                      maxLength: 100000
                      pattern: ^(?P<text_without_NUL>[^\x00]*)$
                      x-kubernetes-int-or-string: true
                      anyOf:
                      - type: integer
                      - type: string
                    valueFrom:
                      description: Where its value comes from, as in a pod.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                maxItems: 256
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              resources:
                description: For each engine pod. Its accelerators are counted for you.
                type: object
                properties:
                  requests:
                    description: What each pod is guaranteed.
                    type: object
                    maxProperties: 64
                    additionalProperties:
                      maxLength: 32
                      minimum: 0
                      pattern: ^(?P<an_amount_such_as_2_or_500m_or_16Gi>([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?)$
                      x-kubernetes-int-or-string: true
                      anyOf:
                      - type: integer
                      - type: string
                  limits:
                    description: What each pod may use at most.
                    type: object
                    maxProperties: 64
                    additionalProperties:
                      maxLength: 32
                      minimum: 0
                      pattern: ^(?P<an_amount_such_as_2_or_500m_or_16Gi>([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?)$
                      x-kubernetes-int-or-string: true
                      anyOf:
                      - type: integer
                      - type: string
              image:
                description: The engines' image. Left out, the operator's default for the accelerator.
                type: string
                maxLength: 1024
                x-kubernetes-validations: *id006
              imagePullSecrets:
                description: For pulling the engines' and the router's images.
                type: array
                items:
                  type: object
                  required:
                  - name
                  properties:
                    name:
                      description: The name of a Secret in the resource's namespace.
                      type: string
                      maxLength: 253
                      x-kubernetes-validations: *id010
                maxItems: 16
              weights:
                description: Where the model's files come from. Left out, the model hub.
                type: object
                x-kubernetes-validations:
                - message: set persistentVolumeClaim or hostPath, not both
                  rule: '!has(self.persistentVolumeClaim) || !has(self.hostPath)'
                - message: subPath needs persistentVolumeClaim or hostPath
                  rule: '!has(self.subPath) || self.subPath == '''' || has(self.persistentVolumeClaim) || has(self.hostPath)'
                properties:
                  persistentVolumeClaim:
                    description: A claim that holds the model's files. It is mounted read-only.
                    type: string
                    maxLength: 253
                    x-kubernetes-validations: *id010
                  hostPath:
                    description: A folder on every node that holds the model's files. It is mounted read-only.
                    type: string
                    maxLength: 4096
                    x-kubernetes-validations: *id011
                  tokenSecret:
                    description: Holds the token for the model hub.
                    type: object
                    required:
                    - name
                    - key
                    properties:
                      name:
                        description: The name of a Secret in the resource's namespace.
                        type: string
                        maxLength: 253
                        x-kubernetes-validations: *id010
                      key:
                        description: The key within the Secret.
                        type: string
                        maxLength: 253
                        x-kubernetes-validations: &id014
                        - message: is no key of a Secret; use letters, digits, -, _ and .
                          rule: self.matches(r'^([-._a-zA-Z0-9]+)$')
                  subPath:
                    description: The model's folder within the claim or the host path.
                    type: string
                    maxLength: 4096
                    x-kubernetes-validations: &id012
                    - message: must be a relative path without `..`
                      rule: '!self.startsWith(''/'') && !(''/'' + self + ''/'').contains(''/../'')'
              draftWeights:
                description: Where a speculative draft's own files come from. They take the place of the model that
                  --speculative-config names.
                type: object
                x-kubernetes-validations:
                - message: set persistentVolumeClaim or hostPath, not both
                  rule: '!has(self.persistentVolumeClaim) || !has(self.hostPath)'
                - message: set persistentVolumeClaim or hostPath
                  rule: has(self.persistentVolumeClaim) || has(self.hostPath)
                properties:
                  persistentVolumeClaim:
                    description: A claim that holds the draft's files. It is mounted read-only.
                    type: string
                    maxLength: 253
                    x-kubernetes-validations: *id010
                  hostPath:
                    description: A folder on every node that holds the draft's files. It is mounted read-only.
                    type: string
                    maxLength: 4096
                    x-kubernetes-validations: *id011
                  subPath:
                    description: The draft's folder within the claim or the host path.
                    type: string
                    maxLength: 4096
                    x-kubernetes-validations: *id012
              hiddenStates:
                description: The layers whose states prefill writes out for each prompt, and where to.
                type: object
                required:
                - layers
                - path
                x-kubernetes-validations: *id013
                properties:
                  persistentVolumeClaim:
                    description: A claim that prefill's pods write to.
                    type: string
                    maxLength: 253
                    x-kubernetes-validations: *id010
                  hostPath:
                    description: A folder on every node that prefill's pods write to.
                    type: string
                    maxLength: 4096
                    x-kubernetes-validations: *id011
                  layers:
                    description: 0 is the embeddings, and N the output of the Nth layer, before any final norm.
                    type: array
                    items:
                      type: integer
                      maximum: 1024
                      minimum: 0
                    maxItems: 256
                    minItems: 1
                    x-kubernetes-list-type: set
                  path:
                    description: 'The folder to write to: within the claim or the host path, where `.` is the top,
                      or with neither, as the engine sees it.'
                    type: string
                    maxLength: 4096
                    x-kubernetes-validations:
                    - message: names no folder
                      rule: self.matches(r'^([^\x00]+)$')
              apiKeySecret:
                description: Holds the keys that clients may send, one to a line. A change needs no restart.
                type: object
                required:
                - name
                - key
                properties:
                  name:
                    description: The name of a Secret in the resource's namespace.
                    type: string
                    maxLength: 253
                    x-kubernetes-validations: *id010
                  key:
                    description: The key within the Secret.
                    type: string
                    maxLength: 253
                    x-kubernetes-validations: *id014
              sharedMemory:
                description: The limit of each engine pod's /dev/shm.
                maxLength: 32
                minimum: 0
                pattern: ^(?P<an_amount_such_as_2_or_500m_or_16Gi>([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?)$
                x-kubernetes-int-or-string: true
                x-kubernetes-validations:
                - message: must be more than 0
                  rule: 'type(self) == int ? self > 0 : self.matches(''^[0.]*[1-9]'')'
                anyOf:
                - type: integer
                - type: string
                default: 16Gi
              network:
                description: How engine pods reach each other.
                type: object
                default:
                  host: false
                properties:
                  host:
                    description: Whether engine pods use their node's network.
                    type: boolean
                    default: false
                  interface:
                    description: The interface for collectives and the hand-over. Left out, the one with the pod's
                      IP.
                    type: string
                    maxLength: 15
                    x-kubernetes-validations:
                    - message: is no interface's name; give one such as eth0
                      rule: self.matches(r'^([a-zA-Z0-9][-._a-zA-Z0-9]*)$')
              ascend:
                description: The kind of Ascend nodes.
                type: object
                default:
                  generation: A2
                  fabric: hccs
                  resourceName: huawei.com/Ascend910
                properties:
                  generation:
                    description: Atlas A2 nodes have 8 NPUs, and A3 nodes 16. Each has its own image.
                    type: string
                    enum:
                    - A2
                    - A3
                    default: A2
                  fabric:
                    description: What joins the NPUs of one node. Between A2 nodes it is always RoCE.
                    type: string
                    enum:
                    - hccs
                    - roce
                    default: hccs
                  resourceName:
                    description: The resource that the device plugin advertises. CCE's is huawei.com/ascend-1980.
                    type: string
                    maxLength: 253
                    x-kubernetes-validations:
                    - message: is no resource's name; give one such as huawei.com/Ascend910
                      rule: self.matches(r'^([a-z0-9][-.a-z0-9]*/[A-Za-z0-9][-._A-Za-z0-9]*)$')
                    default: huawei.com/Ascend910
              scheduling:
                description: How an engine's pods are placed.
                type: object
                default:
                  gang: none
                  deadlineSeconds: 300
                properties:
                  gang:
                    description: With volcano, each engine's pods are placed all at once or not at all.
                    type: string
                    enum:
                    - none
                    - volcano
                    default: none
                  queue:
                    description: The Volcano queue.
                    type: string
                    maxLength: 253
                    x-kubernetes-validations: *id010
                  deadlineSeconds:
                    description: How long an engine may stay half placed before it gives its devices back, and how
                      long a replacement may stay unable to start before a rollout in place goes back.
                    type: integer
                    maximum: 86400
                    minimum: 1
                    default: 300
              startupSeconds:
                description: How long an engine may take to fetch and load the model.
                type: integer
                maximum: 86400
                minimum: 1
                default: 1800
              drainSeconds:
                description: How long a stopping pod may take to finish its requests.
                type: integer
                maximum: 86400
                minimum: 1
                default: 300
              podTemplate:
                description: A pod's metadata and spec, laid over both roles' pods, before a role's own, for all
                  that has no field here. Maps merge, lists of named items merge by name, and other values replace.
                  The container is named engine.
                type: object
                maxProperties: 64
                x-kubernetes-validations: *id007
                additionalProperties:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
            description: What to serve, and on what.
          status:
            type: object
            required:
            - observedGeneration
            properties:
              observedGeneration:
                description: The generation of the spec that this status speaks of.
                type: integer
              url:
                description: The OpenAI base URL.
                type: string
              conditions:
                description: Whether it serves, and why not.
                type: array
                items:
                  type: object
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - observedGeneration
                  - lastTransitionTime
                  properties:
                    type:
                      description: Ready, PrefillReady, DecodeReady, RouterReady, TransferVerified, RolledOut or
                        Autoscaling.
                      type: string
                    status:
                      description: Whether it holds.
                      type: string
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                    reason:
                      description: The cause, in one word.
                      type: string
                    message:
                      description: The cause, in full.
                      type: string
                    observedGeneration:
                      description: The generation of the spec that it speaks of.
                      type: integer
                    lastTransitionTime:
                      description: When its status last changed.
                      type: string
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              prefill:
                description: The prefill engines.
                type: object
                required:
                - replicas
                - readyReplicas
                - updatedReplicas
                - summary
                - revision
                - selector
                properties:
                  replicas:
                    description: Engines that exist, of any revision.
                    type: integer
                  readyReplicas:
                    description: Engines that take traffic, of any revision.
                    type: integer
                  updatedReplicas:
                    description: Engines that take traffic and match the spec.
                    type: integer
                  summary:
                    description: Engines that take traffic, over those asked for.
                    type: string
                  revision:
                    description: The revision that matches the spec.
                    type: string
                  selector:
                    description: Selects the first pod of each engine.
                    type: string
                  scaling:
                    description: Present while the role is autoscaled, and until it is back at its replicas.
                    type: object
                    required:
                    - replicas
                    - specReplicas
                    properties:
                      replicas:
                        description: The engines that the operator has chosen to have.
                        type: integer
                      specReplicas:
                        description: The spec's replicas, in whose place that stands.
                        type: integer
                      nextStepTime:
                        description: With autoscaling turned off, when the next engine is stopped.
                        type: string
              decode:
                description: The decode engines.
                type: object
                required:
                - replicas
                - readyReplicas
                - updatedReplicas
                - summary
                - revision
                - selector
                properties:
                  replicas:
                    description: Engines that exist, of any revision.
                    type: integer
                  readyReplicas:
                    description: Engines that take traffic, of any revision.
                    type: integer
                  updatedReplicas:
                    description: Engines that take traffic and match the spec.
                    type: integer
                  summary:
                    description: Engines that take traffic, over those asked for.
                    type: string
                  revision:
                    description: The revision that matches the spec.
                    type: string
                  selector:
                    description: Selects the first pod of each engine.
                    type: string
                  scaling:
                    description: Present while the role is autoscaled, and until it is back at its replicas.
                    type: object
                    required:
                    - replicas
                    - specReplicas
                    properties:
                      replicas:
                        description: The engines that the operator has chosen to have.
                        type: integer
                      specReplicas:
                        description: The spec's replicas, in whose place that stands.
                        type: integer
                      nextStepTime:
                        description: With autoscaling turned off, when the next engine is stopped.
                        type: string
              transfer:
                description: The last probe hand-over.
                type: object
                required:
                - prefill
                - decode
                - time
                - verdict
                - transport
                - codec
                properties:
                  prefill:
                    description: The prefill pod.
                    type: string
                  decode:
                    description: The decode pod.
                    type: string
                  time:
                    description: When it ran.
                    type: string
                  verdict:
                    description: Whether the hand-over was right.
                    type: string
                    enum:
                    - pass
                    - fail
                  transport:
                    description: What Mooncake really used.
                    type: string
                  codec:
                    description: How the cache travelled.
                    type: string
                  bytesPerSecond:
                    description: The bandwidth measured.
                    type: integer
                  wireBytes:
                    description: Bytes sent.
                    type: integer
                  rawBytes:
                    description: Bytes of the cache that they stand for.
                    type: integer
                  codecError:
                    description: Root mean square, relative to the values'.
                    type: number
                  logprobGap:
                    description: Between decode's logprobs and prefill's.
                    type: number
            description: What the operator last saw.
